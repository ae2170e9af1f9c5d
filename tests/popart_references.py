"""What the larger ops of the domain ai.graphcore compute, in NumPy.

Each function takes an op's inputs in the op's order. One for several outputs returns a tuple.
"""

import itertools
import math
from collections import defaultdict

import numpy as np

EPSILON = 1e-5


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def gelu_erf(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))


def with_rows(x, rows, values):
    """A copy of ``x`` in which these rows have new values."""
    x = x.copy()
    x[rows] = values
    return x


def batch_norm(x, scale, bias, running_mean, running_variance):
    """The five outputs of training, for an input of rank 3."""
    mean = x.mean((0, 2))
    variance = x.var((0, 2))
    normalized = (x - mean[:, None]) / np.sqrt(variance[:, None] + EPSILON)
    y = normalized * scale[:, None] + bias[:, None]
    unbiased = x.var((0, 2), ddof=1)
    new_mean = running_mean * 0.9 + mean * 0.1
    new_variance = running_variance * 0.9 + unbiased * 0.1
    return y, new_mean, new_variance, mean, unbiased


def group_norm(x, scale, bias, groups):
    """The result, and the mean and inverse deviation of each group of each example."""
    rows = x.reshape(len(x) * groups, -1)
    mean = rows.mean(1)
    inverse_deviation = 1 / np.sqrt(rows.var(1) + EPSILON)
    normalized = ((rows - mean[:, None]) * inverse_deviation[:, None]).reshape(x.shape)
    channels_last = np.moveaxis(normalized, 1, -1)
    return np.moveaxis(channels_last * scale + bias, -1, 1), mean, inverse_deviation


def two_convolutions(image, kernel, bias, signal, taps):
    """A padded 2 x 2 convolution that skips every other row, and one of a dilated 1-D input."""
    padded = np.pad(image, [(0, 0), (0, 0), (1, 0), (0, 1)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), axis=(2, 3))
    strided = np.einsum("nchwij,ocij->nohw", patches[:, :, ::2], kernel) + bias[:, None, None]

    dilated = np.zeros(2 * signal.size - 1)
    dilated[::2] = signal.ravel()
    with_padded_output = np.pad(np.correlate(dilated, taps.ravel()), (1, 2))
    return strided, with_padded_output[None, None]


def lstm(x, weights, bias, state, lengths=None):
    """The output of each step, and the last cell state."""
    outputs, _, cell = _run_lstm(x, weights, bias, state, lengths)
    return outputs, cell


def last_of_lstm(x, weights, bias, state, lengths):
    """The last hidden state and cell state of each sequence."""
    _, hidden, cell = _run_lstm(x, weights, bias, state, lengths)
    return hidden, cell


def _run_lstm(x, weights, bias, state, lengths):
    hidden, cell = state
    outputs = []
    for step, step_input in enumerate(x):
        gates = np.concatenate([step_input, hidden], 1) @ weights + bias[:, None]
        forget_gate, input_gate, candidate, output_gate = gates
        new_cell = sigmoid(forget_gate) * cell + sigmoid(input_gate) * np.tanh(candidate)
        new_hidden = sigmoid(output_gate) * np.tanh(new_cell)
        # A sequence that has ended keeps its state, and gives zeros.
        is_running = True if lengths is None else (step < lengths)[:, None]
        cell = np.where(is_running, new_cell, cell)
        hidden = np.where(is_running, new_hidden, hidden)
        outputs.append(hidden * is_running)
    return np.stack(outputs), hidden, cell


def _labelling_probabilities(log_probabilities, blank=0):
    """The probability of each labelling of one sequence, as the sum over all its paths."""
    frames, classes = log_probabilities.shape
    probabilities = defaultdict(float)
    for path in itertools.product(range(classes), repeat=frames):
        # CTC merges repeats, and then drops the blanks.
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        probabilities[labels] += np.exp(log_probabilities[range(frames), path].sum())
    return dict(probabilities)


def ctc_losses(x, targets, frame_counts, target_lengths):
    """The loss of each sequence of ``x``, whose axes are frames, sequences and classes."""
    losses = []
    for sequence, frame_count in enumerate(frame_counts):
        probabilities = _labelling_probabilities(x[:frame_count, sequence])
        target = tuple(targets[sequence, : target_lengths[sequence]])
        losses.append(-np.log(probabilities[target]))
    return np.array(losses)


def mean_ctc_loss(x, targets, frame_counts, target_lengths):
    return np.mean(ctc_losses(x, targets, frame_counts, target_lengths) / target_lengths)


def ctc_loss_without_first(x, targets, frame_counts, target_lengths):
    return ctc_losses(x[:, 1:], targets[1:], frame_counts[1:], target_lengths[1:]).sum()


def two_likeliest_labellings(x, frame_counts):
    """For each sequence: their log-probabilities, their lengths, and their padded labels."""
    shape = (len(frame_counts), 2)
    log_probabilities = np.zeros(shape)
    lengths = np.zeros(shape, int)
    padded_labels = np.zeros((*shape, len(x)), int)
    for sequence, frame_count in enumerate(frame_counts):
        probabilities = _labelling_probabilities(x[:frame_count, sequence])
        likeliest = sorted(probabilities, key=probabilities.get, reverse=True)[:2]
        for rank, labels in enumerate(likeliest):
            log_probabilities[sequence, rank] = np.log(probabilities[labels])
            lengths[sequence, rank] = len(labels)
            padded_labels[sequence, rank, : len(labels)] = labels
    return log_probabilities, lengths, padded_labels


def scatter_reduce(source, indices, initial=None, *, combine, empty=0):
    """Sends each element to a column of its row, in a 3 x 3 result.

    Without ``initial``, the first element to arrive is stored as it is, and a place that gets
    none holds ``empty``.
    """
    result = np.full((3, 3), empty, float) if initial is None else initial.copy()
    is_empty = np.full(result.shape, initial is None)
    for (row, column), target in np.ndenumerate(indices):
        value = source[row, column]
        if not is_empty[row, target]:
            value = combine(result[row, target], value)
        result[row, target] = value
        is_empty[row, target] = False
    return result


def _b_spline(degree, x):
    """The uniform B-spline, by the recursion of Cox and de Boor."""
    if degree == 0:
        return float(0 <= x < 1)
    rising = x * _b_spline(degree - 1, x)
    falling = (degree + 1 - x) * _b_spline(degree - 1, x - 1)
    return (rising + falling) / degree


def spline_basis(points, kernel_sizes, is_open, degree):
    """For each 2-D point, the basis functions around it and the indices of their weights."""
    positions = points * (kernel_sizes - degree * is_open.astype(int))
    basis = []
    indices = []
    for position in positions:
        # The offset in the first dimension changes fastest.
        for second, first in np.ndindex(degree + 1, degree + 1):
            along_first = _b_spline(degree, position[0] % 1 + degree - first)
            along_second = _b_spline(degree, position[1] % 1 + degree - second)
            basis.append(along_first * along_second)
            knot = (position.astype(int) + np.array([first, second])) % kernel_sizes
            indices.append(knot[0] + knot[1] * kernel_sizes[0])
    return np.reshape(basis, (len(points), -1)), np.reshape(indices, (len(points), -1))

//! Mel spectra: the power of a short window of sound, summed in bands that widen with their pitch.

use std::f64::consts::TAU;
use std::sync::Arc;

use rustfft::num_complex::Complex;
use rustfft::{Fft, FftPlanner};

/// Slaney's scale is linear up to here, and logarithmic beyond.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;
/// Above the knee, 27 mels span this factor.
const SLANEY_FACTOR: f64 = 6.4;

/// Computes the mel spectrum of one frame at a time.
pub(super) struct MelSpectrum {
    window: Vec<f32>,
    fft: Arc<dyn Fft<f32>>,
    bands: Vec<Band>,
}

/// A triangular filter, without the zeros on either side.
struct Band {
    first_bin: usize,
    weights: Vec<f32>,
}

impl Band {
    /// `corners` are where it starts, peaks and ends, on the scale on which the FFT's bins are at `bins`.
    fn new(corners: &[f64], bins: &[f64], height: f64) -> Self {
        let weight = |bin: f64| {
            let rising = (bin - corners[0]) / (corners[1] - corners[0]);
            let falling = (corners[2] - bin) / (corners[2] - corners[1]);
            (rising.min(falling) * height) as f32
        };
        let first_bin = bins.partition_point(|&bin| bin <= corners[0]);
        let inside = bins[first_bin..].iter().take_while(|&&bin| bin < corners[2]);
        Self { first_bin, weights: inside.map(|&bin| weight(bin)).collect() }
    }
}

impl MelSpectrum {
    /// Whisper's: a periodic Hann window, and bands of equal area on Slaney's scale up to 8 kHz.
    pub fn slaney(rate: usize, fft_len: usize, band_count: usize) -> Self {
        const HIGHEST_HERTZ: f64 = 8000.0;
        let highest = KNEE_MELS + 27.0 * (HIGHEST_HERTZ / KNEE_HERTZ).log(SLANEY_FACTOR);
        let to_hertz = |mels: f64| {
            if mels < KNEE_MELS {
                mels * KNEE_HERTZ / KNEE_MELS
            } else {
                KNEE_HERTZ * SLANEY_FACTOR.powf((mels - KNEE_MELS) / 27.0)
            }
        };
        let corners: Vec<_> = evenly_spaced(0.0, highest, band_count + 2).map(to_hertz).collect();
        let bins: Vec<_> = bin_frequencies(rate, fft_len).collect();
        let band = |corners: &[f64]| Band::new(corners, &bins, 2.0 / (corners[2] - corners[0]));
        Self {
            window: hann(fft_len, fft_len),
            fft: FftPlanner::new().plan_fft_forward(fft_len),
            bands: corners.windows(3).map(band).collect(),
        }
    }

    /// Kaldi's: a symmetric Hann window, and bands of equal height that are triangles on its own scale.
    pub fn kaldi(rate: usize, window_len: usize, band_count: usize) -> Self {
        const LOWEST_HERTZ: f64 = 20.0;
        let to_mels = |hertz: f64| 1127.0 * (hertz / 700.0).ln_1p();
        let fft_len = window_len.next_power_of_two();
        let highest = to_mels(rate as f64 / 2.0);
        let corners: Vec<_> =
            evenly_spaced(to_mels(LOWEST_HERTZ), highest, band_count + 2).collect();
        let bins: Vec<_> = bin_frequencies(rate, fft_len).map(to_mels).collect();
        Self {
            window: hann(window_len, window_len - 1),
            fft: FftPlanner::new().plan_fft_forward(fft_len),
            bands: corners.windows(3).map(|corners| Band::new(corners, &bins, 1.0)).collect(),
        }
    }

    pub fn window_len(&self) -> usize {
        self.window.len()
    }

    /// The power in each band, for a `frame` as long as the window.
    pub fn powers(&self, frame: &[f32]) -> Vec<f32> {
        let mut spectrum = vec![Complex::default(); self.fft.len()];
        for (bin, (sample, weight)) in spectrum.iter_mut().zip(frame.iter().zip(&self.window)) {
            bin.re = sample * weight;
        }
        self.fft.process(&mut spectrum);

        let power = |band: &Band| {
            let bins = spectrum[band.first_bin..].iter().zip(&band.weights);
            bins.map(|(bin, weight)| bin.norm_sqr() * weight).sum()
        };
        self.bands.iter().map(power).collect()
    }
}

fn evenly_spaced(first: f64, last: f64, count: usize) -> impl Iterator<Item = f64> {
    (0..count).map(move |index| first + (last - first) * index as f64 / (count - 1) as f64)
}

fn bin_frequencies(rate: usize, fft_len: usize) -> impl Iterator<Item = f64> {
    (0..=fft_len / 2).map(move |bin| bin as f64 * rate as f64 / fft_len as f64)
}

fn hann(len: usize, period: usize) -> Vec<f32> {
    (0..len).map(|index| (0.5 - 0.5 * (TAU * index as f64 / period as f64).cos()) as f32).collect()
}

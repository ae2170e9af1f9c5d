//! What a model takes of a clip, as Transformers' feature extractors compute it.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use whaam_ir::{Result, bail, ensure, error};

use super::decode::RATES;
use super::mel::MelSpectrum;
use crate::read_json;

/// A processor that is saved whole has its feature extractor inside the second.
const CONFIG_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
const TYPE_KEY: &str = "feature_extractor_type";
/// Far above any model's, so that a damaged file cannot ask for all memory.
const LARGEST_SETTING: usize = 1 << 14;
/// The window and the hop of Kaldi's frames, in parts of a second.
const KALDI_WINDOWS_PER_SECOND: usize = 40;
const KALDI_HOPS_PER_SECOND: usize = 100;

/// How a clip becomes a model's input. Exports hold it as JSON, so the names of its fields are part of a
/// stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Features {
    /// The samples in a second.
    pub sampling_rate: usize,
    kind: Kind,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// The samples themselves, as wav2vec2 and HuBERT take them.
    Waveform { normalizes: bool, padding: f32 },
    /// Whisper's `[bands, frames]`, of a clip that is padded to a fixed length.
    LogMel { bands: usize, window: usize, hop: usize, seconds: usize },
    /// The Audio Spectrogram Transformer's `[frames, bands]`.
    FilterBank { bands: usize, frames: usize, mean: f32, divisor: f32 },
}

impl Features {
    /// Reads `preprocessor_config.json`, or the one in the folder at `path`. It is `None` if there is
    /// none, or if that is not about sound.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let mut files = vec![path.to_path_buf()];
        if path.is_dir() {
            files = CONFIG_FILES.iter().map(|name| path.join(name)).collect();
            files.retain(|file| file.symlink_metadata().is_ok());
        }
        for file in files {
            let whole = read_json(&file)?;
            let config = whole.get("feature_extractor").unwrap_or(&whole);
            if config.get("sampling_rate").is_some() {
                return Self::read(config).map(Some).map_err(|error| error.within(file.display()));
            }
        }
        Ok(None)
    }

    /// A setting that is left out has the default of its class in Transformers.
    fn read(config: &Value) -> Result<Self> {
        let number = |key: &str, default: f64| match &config[key] {
            Value::Null => Ok(default),
            value => value.as_f64().ok_or_else(|| error!(Data, "{key} is {value}, not a number")),
        };
        let count =
            |key: &str, default: u32| number(key, default.into()).map(|count| count as usize);
        let normalizes = config["do_normalize"] != false;

        // The first files of wav2vec2 name no class.
        let kind = match config[TYPE_KEY].as_str() {
            Some("Wav2Vec2FeatureExtractor") | None if count("feature_size", 1)? == 1 => {
                ensure!(config["padding_side"] != "left", Unsupported, "it pads on the left");
                Kind::Waveform { normalizes, padding: number("padding_value", 0.0)? as f32 }
            }
            Some("WhisperFeatureExtractor") => Kind::LogMel {
                bands: count("feature_size", 80)?,
                window: count("n_fft", 400)?,
                hop: count("hop_length", 160)?,
                seconds: count("chunk_length", 30)?,
            },
            Some("ASTFeatureExtractor") => Kind::FilterBank {
                bands: count("num_mel_bins", 128)?,
                frames: count("max_length", 1024)?,
                mean: if normalizes { number("mean", -4.267_739_3)? as f32 } else { 0.0 },
                divisor: if normalizes { 2.0 * number("std", 4.568_997_4)? as f32 } else { 1.0 },
            },
            _ => bail!(
                Unsupported,
                "its {TYPE_KEY} is {}; whaam computes the features of Wav2Vec2, Whisper and AST, and an .npz archive can hold others",
                config[TYPE_KEY]
            ),
        };
        Ok(Self { sampling_rate: count("sampling_rate", 16000)?, kind })
    }

    /// The most samples that the features cover, if they have a fixed size. The rest is left out.
    pub fn most_samples(&self) -> Option<usize> {
        let rate = self.sampling_rate;
        match self.kind {
            Kind::Waveform { .. } => None,
            Kind::LogMel { seconds, .. } => Some(seconds * rate),
            Kind::FilterBank { frames, .. } => {
                Some(frames * (rate / KALDI_HOPS_PER_SECOND) + rate / KALDI_WINDOWS_PER_SECOND)
            }
        }
    }

    fn check(&self) -> Result<()> {
        let rate = self.sampling_rate;
        ensure!(
            RATES.contains(&rate),
            Data,
            "the sampling_rate is {rate}; expected one in {RATES:?}"
        );
        let are_sizes =
            |sizes: &[usize]| sizes.iter().all(|size| (1..=LARGEST_SETTING).contains(size));
        let is_valid = match self.kind {
            Kind::Waveform { .. } => true,
            Kind::LogMel { bands, window, hop, seconds } => {
                are_sizes(&[bands, window, hop, seconds])
                    && window < seconds * rate
                    && are_sizes(&[seconds * rate / hop])
            }
            Kind::FilterBank { bands, frames, divisor, .. } => {
                are_sizes(&[bands, frames]) && divisor > 0.0
            }
        };
        ensure!(is_valid, Data, "a size in the settings of the features is 0 or too large");
        Ok(())
    }
}

/// [`Features`] that are ready to be computed.
pub(super) struct Extractor {
    features: Features,
    /// A waveform needs none.
    spectrum: Option<MelSpectrum>,
}

impl Extractor {
    pub fn new(features: &Features) -> Result<Self> {
        features.check()?;
        let rate = features.sampling_rate;
        let spectrum = match features.kind {
            Kind::Waveform { .. } => None,
            Kind::LogMel { bands, window, .. } => Some(MelSpectrum::slaney(rate, window, bands)),
            Kind::FilterBank { bands, .. } => {
                Some(MelSpectrum::kaldi(rate, rate / KALDI_WINDOWS_PER_SECOND, bands))
            }
        };
        Ok(Self { features: features.clone(), spectrum })
    }

    pub fn sampling_rate(&self) -> usize {
        self.features.sampling_rate
    }

    /// The shape of each clip's features, unless those are a waveform.
    pub fn fixed_shape(&self) -> Option<[usize; 2]> {
        match self.features.kind {
            Kind::Waveform { .. } => None,
            Kind::LogMel { bands, hop, seconds, .. } => {
                Some([bands, seconds * self.sampling_rate() / hop])
            }
            Kind::FilterBank { bands, frames, .. } => Some([frames, bands]),
        }
    }

    /// Fills `row`, which has the fixed shape or else room for all `samples`.
    pub fn write(&self, mut samples: Vec<f32>, row: &mut [f32]) {
        match (self.features.kind, &self.spectrum) {
            (Kind::Waveform { normalizes, padding }, _) => {
                if normalizes {
                    standardize(&mut samples);
                }
                samples.resize(row.len(), padding);
                row.copy_from_slice(&samples);
            }
            (Kind::LogMel { bands, hop, seconds, .. }, Some(spectrum)) => {
                samples.resize(seconds * self.sampling_rate(), 0.0);
                write_log_mel(spectrum, &samples, hop, row.len() / bands, row);
            }
            (Kind::FilterBank { bands, mean, divisor, .. }, Some(spectrum)) => {
                row.fill(0.0);
                let hop = self.sampling_rate() / KALDI_HOPS_PER_SECOND;
                let frames = samples.windows(spectrum.window_len()).step_by(hop);
                for (values, frame) in row.chunks_exact_mut(bands).zip(frames) {
                    write_filter_bank(spectrum, frame, values);
                }
                for value in row {
                    *value = (*value - mean) / divisor;
                }
            }
            (_, None) => {}
        }
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len();
    values.sum::<f64>() / count as f64
}

/// Gives `samples` a mean of 0 and a variance of 1.
fn standardize(samples: &mut [f32]) {
    const EPSILON: f64 = 1e-7;
    let centre = mean(samples.iter().map(|&sample| sample.into()));
    let variance = mean(samples.iter().map(|&sample| (f64::from(sample) - centre).powi(2)));
    let deviation = (variance + EPSILON).sqrt();
    for sample in samples {
        *sample = ((f64::from(*sample) - centre) / deviation) as f32;
    }
}

/// Whisper's spectrogram: logarithms within 80 dB of the loudest, scaled to lie around 0.
fn write_log_mel(
    spectrum: &MelSpectrum,
    samples: &[f32],
    hop: usize,
    frames: usize,
    row: &mut [f32],
) {
    const QUIETEST: f32 = -10.0;
    const RANGE: f32 = 8.0;

    // Frames are centred on their hops, so the clip is mirrored at both ends.
    let margin = spectrum.window_len().div_ceil(2);
    let mut padded: Vec<_> = samples[1..=spectrum.window_len() / 2].iter().rev().copied().collect();
    padded.extend(samples);
    padded.extend(samples.iter().rev().skip(1).take(margin));
    // Most of a short clip's frames are padding, which needs no FFT.
    let sound_len = padded.iter().rposition(|&sample| sample != 0.0).map_or(0, |last| last + 1);
    let sounding = sound_len.div_ceil(hop).min(frames);

    row.fill(QUIETEST);
    let mut loudest = QUIETEST;
    let windows = padded.windows(spectrum.window_len()).step_by(hop);
    for (time, frame) in windows.take(sounding).enumerate() {
        for (band, power) in spectrum.powers(frame).into_iter().enumerate() {
            let level = power.log10().max(QUIETEST);
            loudest = loudest.max(level);
            row[band * frames + time] = level;
        }
    }
    for level in row {
        *level = (level.max(loudest - RANGE) + 4.0) / 4.0;
    }
}

/// Kaldi's log energies of one `frame`, whose mean is removed and whose high pitches are stressed.
fn write_filter_bank(spectrum: &MelSpectrum, frame: &[f32], energies: &mut [f32]) {
    const PRE_EMPHASIS: f32 = 0.97;
    let centre = mean(frame.iter().map(|&sample| sample.into())) as f32;
    let mut stressed = Vec::with_capacity(frame.len());
    let mut previous = frame[0] - centre;
    for sample in frame.iter().map(|sample| sample - centre) {
        stressed.push(sample - PRE_EMPHASIS * previous);
        previous = sample;
    }
    for (energy, power) in energies.iter_mut().zip(spectrum.powers(&stressed)) {
        *energy = power.max(f32::EPSILON).ln();
    }
}

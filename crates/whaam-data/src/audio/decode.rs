//! From a WAV, FLAC or MP3 file to one channel of samples, at any rate.

use std::io::{Cursor, ErrorKind};
use std::ops::RangeInclusive;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler, SincInterpolationParameters, SincInterpolationType,
    WindowFunction,
};
use symphonia::core::codecs::audio::AudioDecoderOptions;
use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::errors::Error as CodecError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatOptions, TrackType};
use symphonia::core::io::{MediaSourceStream, MediaSourceStreamOptions, ReadOnlySource};
use symphonia::core::meta::MetadataOptions;
use whaam_ir::{Error, Result, bail, ensure, error};

/// The sampling rates that a file or a model may have.
pub(super) const RATES: RangeInclusive<usize> = 1000..=768_000;
/// A small file can unpack to any length, so decoding stops here.
const LONGEST_SECONDS: usize = 3600;
/// How many samples of the lower rate the resampling filter spans.
const FILTER_WIDTH: usize = 96;
const CHUNK_SIZE: usize = 1024;
/// A program that writes a WAV file to a pipe cannot know its length, and states 0 or at least this.
const UNKNOWN_LENGTH: u32 = 0x7fff_0000;
/// An MP3 file states its length in a frame without sound, which its count of frames may include.
const MP3_FRAME_SAMPLES: u64 = 1152;

/// One channel of sound.
pub(super) struct Sound {
    samples: Vec<f32>,
    rate: usize,
}

/// The mean of the channels in `file`.
pub(super) fn decode(mut file: Vec<u8>) -> Result<Sound> {
    ensure!(!file.is_empty(), Data, "the file is empty");
    state_piped_length(&mut file);
    // If it could seek, the library would guess the length of an MP3 file that states none, and drop
    // the sound beyond its guess.
    let source = Box::new(ReadOnlySource::new(Cursor::new(file)));
    let stream = MediaSourceStream::new(source, MediaSourceStreamOptions::default());
    let mut reader = symphonia::default::get_probe()
        .probe(&Hint::new(), stream, FormatOptions::default(), MetadataOptions::default())
        .map_err(|why| error!(Data, "expected WAV, FLAC or MP3 ({why})"))?;

    let track = reader.default_track(TrackType::Audio);
    let Some((track, codec)) =
        track.and_then(|track| Some((track, track.codec_params.as_ref()?.audio()?)))
    else {
        bail!(Data, "it has no sound");
    };
    let rate = codec.sample_rate.unwrap_or(0) as usize;
    ensure!(RATES.contains(&rate), Data, "its rate is {rate} Hz; expected one in {RATES:?}");
    let stated_length = track.num_frames;
    let slack = if codec.codec == CODEC_ID_MP3 { MP3_FRAME_SAMPLES } else { 0 };
    let mut decoder = symphonia::default::get_codecs()
        .make_audio_decoder(codec, &AudioDecoderOptions::default())
        .map_err(damaged)?;

    let mut samples = Vec::new();
    let mut interleaved: Vec<f32> = Vec::new();
    while let Some(packet) = reader.next_packet().map_err(damaged)? {
        let decoded = decoder.decode(&packet).map_err(damaged)?;
        let channels = decoded.spec().channels().count().max(1);
        decoded.copy_to_vec_interleaved(&mut interleaved);
        for frame in interleaved.chunks_exact(channels) {
            samples.push(frame.iter().sum::<f32>() / channels as f32);
        }
        let is_within_limit = samples.len() <= LONGEST_SECONDS * rate;
        ensure!(is_within_limit, Data, "it lasts over an hour; cut it into clips");
    }

    let is_whole = stated_length.is_none_or(|stated| samples.len() as u64 + slack >= stated);
    ensure!(is_whole, Data, "it is cut short or damaged");
    ensure!(samples.iter().all(|sample| sample.is_finite()), Data, "a sample is NaN or infinite");
    Ok(Sound { samples, rate })
}

fn damaged(why: CodecError) -> Error {
    match why {
        CodecError::IoError(why) if why.kind() == ErrorKind::UnexpectedEof => {
            error!(Data, "it is cut short")
        }
        other => error!(Data, "{other}"),
    }
}

/// Gives a WAV file that was written to a pipe its real length. The library would take it for one that
/// is cut short.
fn state_piped_length(file: &mut [u8]) -> Option<()> {
    const HEADER_SIZE: usize = 8;
    let size_of_chunk = |file: &[u8], start: usize| {
        Some(u32::from_le_bytes(file.get(start + 4..start + HEADER_SIZE)?.try_into().ok()?))
    };
    if !file.starts_with(b"RIFF") {
        return None;
    }
    // The first chunk follows the file's own header and the word WAVE.
    let mut data_start = HEADER_SIZE + 4;
    while file.get(data_start..data_start + 4)? != b"data" {
        let size = (size_of_chunk(file, data_start)? as usize).checked_next_multiple_of(2)?;
        data_start = data_start.checked_add(size)?.checked_add(HEADER_SIZE)?;
    }
    let is_unknown = |size: u32| size == 0 || size >= UNKNOWN_LENGTH;
    if is_unknown(size_of_chunk(file, data_start)?) {
        for start in [0, data_start] {
            let size = u32::try_from(file.len() - start - HEADER_SIZE).ok()?;
            file[start + 4..start + HEADER_SIZE].copy_from_slice(&size.to_le_bytes());
        }
    }
    Some(())
}

impl Sound {
    pub fn seconds(&self) -> f64 {
        self.samples.len() as f64 / self.rate as f64
    }

    /// The number of samples that [`resampled`](Self::resampled) gives.
    pub fn length_at(&self, rate: usize) -> usize {
        (self.samples.len() as u64 * rate as u64).div_ceil(self.rate as u64) as usize
    }

    pub fn resampled(self, rate: usize) -> Result<Vec<f32>> {
        if rate == self.rate {
            return Ok(self.samples);
        }
        let failed = |why: &dyn std::fmt::Display| error!(Data, "cannot resample it: {why}");
        let filter_len = FILTER_WIDTH * self.rate.div_ceil(rate);
        let filter = SincInterpolationParameters::new(filter_len, WindowFunction::BlackmanHarris2)
            .interpolation(SincInterpolationType::Linear);
        let ratio = rate as f64 / self.rate as f64;
        let mut resampler = Async::new_sinc(ratio, 1.0, &filter, CHUNK_SIZE, 1, FixedAsync::Input)
            .map_err(|why| failed(&why))?;

        let len = self.samples.len();
        let input = InterleavedSlice::new(&self.samples, 1, len).map_err(|why| failed(&why))?;
        let output = resampler.process_all(&input, len, None).map_err(|why| failed(&why))?;
        let mut samples = output.take_data();
        // The library rounds the length in floats.
        samples.resize(self.length_at(rate), 0.0);
        Ok(samples)
    }
}

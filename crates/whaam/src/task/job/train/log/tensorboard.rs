//! Writes scalars as TensorBoard reads them: `Event` messages of its `event.proto`, in a TFRecord file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use buffa::UnknownField;
use buffa::UnknownFieldData::{self, Fixed32, Fixed64, LengthDelimited, Varint};
use crc::{CRC_32_ISCSI, Crc};

use super::Record;
use crate::Scores;

// The numbers of the fields, after the message that each is in.
const EVENT_WALL_TIME: u32 = 1;
const EVENT_STEP: u32 = 2;
const EVENT_FILE_VERSION: u32 = 3;
const EVENT_SUMMARY: u32 = 5;
const EVENT_SESSION_LOG: u32 = 7;
const SUMMARY_VALUE: u32 = 1;
const VALUE_TAG: u32 = 1;
const VALUE_SIMPLE_VALUE: u32 = 2;
const SESSION_LOG_STATUS: u32 = 1;
const STATUS_START: u64 = 1;

/// Starts a new file in `folder`, for a run that has taken `steps_taken` steps.
pub(super) fn create(folder: &Path, steps_taken: usize) -> io::Result<File> {
    std::fs::create_dir_all(folder)?;
    // TensorBoard reads a folder's files in the order of their names.
    let now = now();
    let name = format!("events.out.tfevents.{}.{:09}.whaam", now.as_secs(), now.subsec_nanos());
    let mut file = File::create_new(folder.join(name))?;
    file.write_all(&event(0, field(EVENT_FILE_VERSION, LengthDelimited(b"brain.Event:2".into()))))?;

    // A start makes TensorBoard drop what earlier files hold from that step on.
    let first_step = if steps_taken == 0 { 0 } else { steps_taken + 1 };
    let start = field(SESSION_LOG_STATUS, Varint(STATUS_START));
    file.write_all(&event(first_step, field(EVENT_SESSION_LOG, LengthDelimited(start))))?;
    Ok(file)
}

/// The event with the numbers of `record`.
pub(super) fn scalars(record: &Record<'_>) -> Vec<u8> {
    let mut summary = Vec::new();
    let mut add = |tag: &str, number: f64| {
        let mut value = field(VALUE_TAG, LengthDelimited(tag.into()));
        value.extend(field(VALUE_SIMPLE_VALUE, Fixed32((number as f32).to_bits())));
        summary.extend(field(SUMMARY_VALUE, LengthDelimited(value)));
    };
    if let Some(loss) = record.loss {
        add("train/loss", loss);
    }
    if let Some(lr) = record.lr {
        add("train/lr", lr);
    }
    for (name, value) in record.validation.into_iter().flat_map(Scores::iter) {
        add(&format!("validation/{name}"), value);
    }
    event(record.step, field(EVENT_SUMMARY, LengthDelimited(summary)))
}

/// The record of an event that has one more field, `content`.
fn event(step: usize, content: Vec<u8>) -> Vec<u8> {
    let mut message = field(EVENT_WALL_TIME, Fixed64(now().as_secs_f64().to_bits()));
    message.extend(field(EVENT_STEP, Varint(step as u64)));
    message.extend(content);
    let length = (message.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &message, &checksum(&message)].concat()
}

fn field(number: u32, data: UnknownFieldData) -> Vec<u8> {
    let mut bytes = Vec::new();
    UnknownField { number, data }.write_to(&mut bytes);
    bytes
}

/// CRC-32C, masked as TFRecord has it.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    static CRC_32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    CRC_32C.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

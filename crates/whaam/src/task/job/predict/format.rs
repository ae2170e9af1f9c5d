//! The kinds of file that predictions are written to, which a file's name chooses between.

use std::path::Path;

use whaam_ir::ensure;

use crate::Result;

const PICTURE_FORMATS: &str =
    "avif bmp dcm exr gif heic ico jp2 jpeg jpg jxl nii pbm pgm png pnm ppm svg tga tif tiff webp";

/// The endings of formats that are not written. Any other may be a date, a version or a mark such as
/// `part`, and so misleads no program that finds CSV behind it.
const OTHER_FORMATS: [&str; 6] = [
    // Tables and records.
    "arrow avro db dta feather geojson ipc json jsonl msgpack ndjson ods orc parq parquet pq psv rds \
     sav sqlite tab tfrecord toml xls xlsb xlsm xlsx xml yaml yml",
    // Arrays and models.
    "bin ckpt gguf h5 hdf5 joblib mat nc npy onnx pb pickle pkl pt pth raw safetensors zarr",
    PICTURE_FORMATS,
    // Sound and film.
    "aac avi flac m4a mkv mov mp3 mp4 ogg opus wav webm",
    // Documents.
    "doc docx htm html md odt pdf rtf tex",
    // Archives.
    "7z br bz2 gz lz4 rar tar tgz xz zip zst",
];

#[derive(Clone, Copy)]
pub(super) enum FileFormat {
    /// The raw outputs, as NumPy's `.npz`.
    Archive,
    /// A row for each example.
    Sheet { delimiter: u8 },
}

impl FileFormat {
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let has_extension = |list: &str| list.split(' ').any(|other| other == extension);
        let advice = if has_extension(PICTURE_FORMATS) {
            ". For masks and pictures, name a folder"
        } else {
            ""
        };
        ensure!(
            !OTHER_FORMATS.into_iter().any(has_extension),
            Options,
            "cannot write '{}': predictions are written as .csv, .tsv or .npz, not as .{extension}{advice}",
            path.display()
        );
        Ok(match extension.as_str() {
            "npz" => Self::Archive,
            "tsv" => Self::Sheet { delimiter: b'\t' },
            _ => Self::Sheet { delimiter: b',' },
        })
    }
}

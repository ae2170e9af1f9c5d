//! A model as a folder, the way that Optimum, Transformers.js and ONNX Runtime GenAI write one.
//!
//! Beside the ONNX file it has the tokenizer and the settings. A model that came from a folder is
//! saved as one, with the same names, so that the tool that wrote the first can open the second.

mod class_names;
mod halves;
mod parts;

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use serde_json::Value;
use whaam_data::destination::{check_destination, folder_of};
use whaam_ir::{bail, ensure, error};
use whaam_onnx::Document;

use self::halves::Halves;
use self::parts::{Changes, is_part};
use crate::Result;
use crate::data::source::has_extension;

pub(crate) const GENAI_CONFIG: &str = "genai_config.json";
pub(crate) const TRANSFORMERS_CONFIG: &str = "config.json";
const TOKENIZER_FILE: &str = "tokenizer.json";
/// Where Transformers.js keeps its ONNX files.
const ONNX_SUBFOLDER: &str = "onnx";
const WHOLE_MODEL: &str = "model.onnx";
/// The files that hold a whole model, best first. The others beside them are variants or parts.
const USUAL_FILES: [&str; 3] = [WHOLE_MODEL, "decoder_model_merged.onnx", "decoder_model.onnx"];
/// What GenAI and Optimum add to a model's file name for the file with its weights.
const DATA_SUFFIXES: [&str; 2] = [".data", "_data"];
/// The files that are copied: settings, vocabularies, templates and documents, but no weights.
const COPIED_EXTENSIONS: [&str; 7] = ["json", "jinja", "txt", "model", "tiktoken", "md", "py"];
const COPIED_NAMES: [&str; 2] = ["LICENSE", "NOTICE"];
/// The files that tools prefer to others, so that one left by another model would change this one's replies.
const DECIDING_FILES: [&str; 3] = [GENAI_CONFIG, "generation_config.json", "chat_template.jinja"];
const TEMPLATE_SUBFOLDER: &str = "additional_chat_templates";
/// sentence-transformers keeps the settings of each step in a folder such as `1_Pooling`.
const STEP_SUBFOLDER_ENDINGS: [&str; 2] = ["_Pooling", "_Normalize"];

/// The folder that a model was loaded from.
#[derive(Clone, Debug)]
pub(crate) struct Folder {
    /// It is absolute, since the current folder may change before the model is saved.
    pub root: PathBuf,
    /// The ONNX file's path inside it. For an encoder-decoder in two files, that of the decoder.
    pub model_file: PathBuf,
    halves: Option<Box<Halves>>,
}

impl Folder {
    pub fn open(root: &Path) -> Result<Self> {
        let within = |error: crate::Error| error.within(root.display());
        let Some(model_file) = find_model_file(root).map_err(within)? else {
            bail!(Io, "{}: the folder has no ONNX file; export the model first", root.display());
        };
        let root = std::path::absolute(root).map_err(|why| within(unreadable(why)))?;
        let halves = Halves::among(&onnx_files(&root)?);
        let halves = halves.filter(|halves| halves.decoder == model_file).map(Box::new);
        Ok(Self { root, model_file, halves })
    }

    /// Reads the model. `root` is the folder as the user has named it.
    pub fn read_model(&self, root: &Path) -> Result<Document> {
        match &self.halves {
            Some(halves) => halves.join(root),
            None => Document::open(&root.join(&self.model_file)),
        }
    }

    /// The folder, if it has a tokenizer.
    pub fn tokenizer(&self) -> Option<&Path> {
        has_tokenizer(&self.root).then_some(&self.root)
    }

    /// Fails if [`save`](Self::save) could not write to `out`, or would replace a file there that is not
    /// the model.
    pub fn check_destination(&self, out: &Path) -> Result<()> {
        let shown = out.display();
        ensure!(
            self.root.is_dir(),
            Io,
            "cannot write the folder '{shown}': '{}' is gone, and its files with it. Write a .onnx file instead",
            self.root.display()
        );
        let files = self.copied_files()?;
        for file in &files {
            let contents = self.read(file)?;
            let target = out.join(file);
            ensure!(
                !target.exists()
                    || fs::read(&target)
                        .is_ok_and(|found| class_names::is_copy(file, &contents, &found)),
                Options,
                "cannot write the folder '{shown}': it holds another model or other work, with a different '{}'",
                file.display()
            );
        }
        for name in DECIDING_FILES {
            ensure!(
                !out.join(name).exists() || files.iter().any(|file| file == Path::new(name)),
                Options,
                "cannot write the folder '{shown}': it holds another model's '{name}'"
            );
        }

        if !out.exists() {
            // This drops a slash at the end.
            return check_destination(&out.components().collect::<PathBuf>(), &[]);
        }
        ensure!(out.is_dir(), Io, "cannot write the folder '{shown}': a file has that name");
        if let Some(found) = find_model_file(out).map_err(|error| error.within(&shown))? {
            ensure!(
                found == self.model_file,
                Options,
                "cannot write the folder '{shown}': it holds another model, '{}'",
                found.display()
            );
        }
        check_destination(&out.join(GENAI_CONFIG), &[])
    }

    /// Writes a folder like this one with `document` as its model. Nothing at `out` changes until
    /// all is written, and the files there that have other names stay. Returns a warning if
    /// some of this folder's ONNX files could not be given the same weights.
    pub fn save(&self, document: &Document, out: &Path) -> Result<Option<String>> {
        self.check_destination(out)?;
        let failed = |why: io::Error| error!(Io, "cannot write '{}': {why}", out.display());
        let is_new = !out.exists();
        let scratch = tempfile::tempdir_in(if is_new { folder_of(out) } else { out });
        let scratch = scratch.map_err(failed)?;
        // A temporary folder is private to its owner, and this one has the usual permissions.
        let staged = scratch.path().join("staged");

        let mut files = self.copied_files()?;
        for file in &files {
            // A copy would keep the permissions of a read-only download.
            let contents = class_names::updated(file, self.read(file)?, document);
            let target = staged.join(file);
            make_parent(&target).and_then(|()| fs::write(&target, contents)).map_err(failed)?;
        }
        make_parent(&staged.join(&self.model_file)).map_err(failed)?;
        let Written { files: onnx, warning } = match &self.halves {
            Some(halves) => self.write_halves(halves, document, &staged)?,
            None => self.write_whole(document, &staged)?,
        };
        files.extend(onnx);

        if is_new {
            fs::rename(&staged, out).map_err(failed)?;
        } else {
            for file in files {
                let target = out.join(&file);
                let moved =
                    make_parent(&target).and_then(|()| fs::rename(staged.join(&file), &target));
                if let Err(why) = moved {
                    let kept = scratch.keep();
                    bail!(
                        Io,
                        "{}. The files that were not moved are in '{}'",
                        failed(why),
                        kept.display()
                    );
                }
            }
        }
        Ok(warning)
    }

    /// Writes a model that came from one file into the folder `staged`.
    fn write_whole(&self, document: &Document, staged: &Path) -> Result<Written> {
        let mut files = self.write_model(document, &self.model_file, staged)?;
        files.extend(self.write_other_parts(staged)?);
        Ok(Written { warning: self.left_out_warning(&files)?, files })
    }

    /// Names the folder's ONNX files that are not among the `written` ones.
    fn left_out_warning(&self, written: &[PathBuf]) -> Result<Option<String>> {
        let mut left_out = onnx_files(&self.root)?;
        left_out.retain(|file| !written.contains(file));
        Ok((!left_out.is_empty()).then(|| {
            format!(
                "{left_out:?} cannot take the weights of {:?}, and were not written",
                self.model_file
            )
        }))
    }

    /// Writes `document` as `file` in the folder `staged`, and returns the files that this made.
    fn write_model(&self, document: &Document, file: &Path, staged: &Path) -> Result<Vec<PathBuf>> {
        let DataName { name, is_used } = self.data_name(file);
        let mut files = Vec::new();
        if document.save_with_data_file(&staged.join(file), &name, is_used)? {
            files.push(file.with_file_name(name));
        }
        files.push(file.into());
        Ok(files)
    }

    /// Writes those other files of the same decoder that can take the weights of the `staged` model.
    fn write_other_parts(&self, staged: &Path) -> Result<Vec<PathBuf>> {
        let mut parts = onnx_files(&self.root)?;
        parts.retain(|file| {
            is_part(file) && *file != self.model_file && file.parent() == self.model_file.parent()
        });
        let mut files = Vec::new();
        if parts.is_empty() {
            return Ok(files);
        }
        // A file that no longer opens is only left out, since the trained model must not be lost.
        let open = |file: &Path| Document::open(&self.root.join(file)).ok();
        let trained = Document::open(&staged.join(&self.model_file))?;
        let changes =
            open(&self.model_file).and_then(|original| Changes::between(&original, &trained));
        let Some(changes) = changes else { return Ok(files) };
        for file in parts {
            if let Some(part) = open(&file).and_then(|part| changes.applied_to(part)) {
                files.extend(self.write_model(&part, &file, staged)?);
            }
        }
        Ok(files)
    }

    fn read(&self, file: &Path) -> Result<Vec<u8>> {
        let path = self.root.join(file);
        fs::read(&path).map_err(|why| unreadable(why).within(path.display()))
    }

    fn data_name(&self, file: &Path) -> DataName {
        let model_name = file.file_name().unwrap_or_default().display();
        let names = DATA_SUFFIXES.map(|suffix| format!("{model_name}{suffix}"));
        let model_path = self.root.join(file);
        let used = names.iter().find(|name| model_path.with_file_name(name).exists());
        DataName { name: used.unwrap_or(&names[0]).clone(), is_used: used.is_some() }
    }

    fn copied_files(&self) -> Result<Vec<PathBuf>> {
        let mut files = files_in(&self.root, "")?;
        files.extend(files_in(&self.root, TEMPLATE_SUBFOLDER)?);
        for entry in fs::read_dir(&self.root).map_err(unreadable)? {
            if let Some(name) = entry.map_err(unreadable)?.file_name().to_str()
                && STEP_SUBFOLDER_ENDINGS.iter().any(|ending| name.ends_with(ending))
            {
                files.extend(files_in(&self.root, name)?);
            }
        }
        files.retain(|file| {
            COPIED_EXTENSIONS.iter().any(|extension| has_extension(file, extension))
                || COPIED_NAMES.iter().any(|name| file.ends_with(name))
        });
        Ok(files)
    }
}

/// The ONNX files of a new folder, with those of their weights.
struct Written {
    files: Vec<PathBuf>,
    warning: Option<String>,
}

/// The name of the file for a model's weights.
struct DataName {
    name: String,
    /// Whether the folder has such a file, and so keeps its weights apart whatever their size.
    is_used: bool,
}

pub(crate) fn has_tokenizer(folder: &Path) -> bool {
    folder.join(TOKENIZER_FILE).symlink_metadata().is_ok()
}

/// The settings in the file `name` of `folder`, or null if there is no such file.
pub(crate) fn read_settings(folder: &Path, name: &str) -> Result<Value> {
    let path = folder.join(name);
    if path.symlink_metadata().is_err() {
        return Ok(Value::Null);
    }
    let text = fs::read_to_string(&path).map_err(|why| unreadable(why).within(path.display()))?;
    whaam_data::parse_settings(&text)
        .map_err(|why| error!(Model, "it is not JSON: {why}").within(path.display()))
}

/// The path of the model inside `root`, unless that has no ONNX file.
fn find_model_file(root: &Path) -> Result<Option<PathBuf>> {
    let mut files = onnx_files(root)?;
    let config = read_settings(root, GENAI_CONFIG)?;
    if let Some(named) = config["model"]["decoder"]["filename"].as_str() {
        let only_descends = Path::new(named)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(only_descends, Model, "{GENAI_CONFIG} names '{named}', outside the folder");
        return Ok(Some(named.into()));
    }
    if files.len() <= 1 {
        return Ok(files.pop());
    }

    let named = |name: &str| files.iter().find(|file| file.ends_with(name)).cloned();
    // A decoder that stands beside an encoder is only half of a model.
    let found = if files.iter().any(|file| halves::is_encoder(file)) {
        named(WHOLE_MODEL).or_else(|| Some(Halves::among(&files)?.decoder))
    } else {
        USUAL_FILES.into_iter().find_map(named)
    };
    if found.is_some() {
        return Ok(found);
    }
    bail!(Options, "the folder has several ONNX files, {files:?}; name one of them")
}

fn onnx_files(root: &Path) -> Result<Vec<PathBuf>> {
    let mut files = files_in(root, "")?;
    files.extend(files_in(root, ONNX_SUBFOLDER)?);
    files.retain(|file| has_extension(file, "onnx"));
    Ok(files)
}

/// The files in a `subfolder` that may be missing, as sorted paths from `root`. Hidden ones, such as
/// those that macOS adds, are left out.
fn files_in(root: &Path, subfolder: &str) -> Result<Vec<PathBuf>> {
    let folder = root.join(subfolder);
    let mut files = Vec::new();
    if !folder.is_dir() {
        return Ok(files);
    }
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = entry.file_name();
        if entry.path().is_file() && !name.as_encoded_bytes().starts_with(b".") {
            files.push(Path::new(subfolder).join(name));
        }
    }
    files.sort();
    Ok(files)
}

fn make_parent(file: &Path) -> io::Result<()> {
    fs::create_dir_all(folder_of(file))
}

fn unreadable(why: io::Error) -> crate::Error {
    error!(Io, "cannot read it: {why}")
}

//! Which files are data, as far as their names tell.

use std::collections::HashSet;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use crate::read::{Compression, Format};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileKind {
    Rows(Format),
    Zip,
    /// More follows the format's extension, as in `a.jsonl.1`: a part of the data, or an old copy.
    Suffixed(Format),
    /// Data in a format that is not read, which is named.
    Unreadable(&'static str),
    Media(&'static str),
    Other,
}

/// Names for formats, each with its extensions.
const UNREADABLE: [(&str, &str); 9] = [
    ("HDF5", "h5 hdf5"),
    ("Lance", "lance"),
    ("a table format", "avro feather mds orc sqlite tfrecord tfrecords tsfile vortex"),
    ("a spreadsheet format", "ods xls xlsx"),
    ("a pickle", "pickle pkl"),
    ("CoNLL", "conll conllu"),
    ("an evaluation log", "eval"),
    ("a format for molecules", "afa cif ent fa faa fasta fastq ffn fna fq frn gb gbk genbank mmcif pdb"),
    ("a kind of archive", "7z rar tgz"),
];
const MEDIA: [(&str, &str); 5] = [
    ("images", "avif bmp gif jpeg jpg nii png tif tiff webp"),
    ("audio", "aiff flac m4a mp3 ogg opus wav"),
    ("video", "avi mkv mov mp4 mpeg webm"),
    ("meshes", "glb ply stl"),
    ("PDF documents", "pdf"),
];
/// What tools and editors leave beside a data file, under its name.
const COMPANIONS: &str = "asc bak backup crc dvc html idx index lock log md md5 metadata old orig py sha1 sha256 sha512 sig swp tmp";

/// Files that describe a data set, a project or a model.
static NEVER_DATA: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"(licen[cs]es?([-_.](mit|apache.*|bsd.*|cc.*|[al]?gpl.*|mpl.*|code|data|model))?|readme[._-][a-z]{2}
          |((dev|test)[-_])?requirements([-_](dev|test|docs|cpu|gpu|cuda))?
          |copying|copyright|notice|readme|changelog|citation|contributing|contributors|cmakelists|robots
          |(md5|sha\d+|check)sums?|merges|vocab)\.txt
        | (config|dataset_infos?|dataset_dict|dataset-metadata|croissant|state|package(-lock)?|trainer_state|vocab
          |tokenizer|added_tokens|special_tokens_map|(tokenizer|generation|adapter)_config|.*\.index)\.json
        | dummy_data\.zip | cache-[0-9a-f]{16}.*\.arrow",
    )
});
/// These files are data if other data has their extension. Otherwise they only describe the data.
static SELDOM_DATA: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"((.*[-_.])?(licen[cs]e|requirements|readme|urls)([-_.].*)?|notes?|todo|authors|description|info|log)\.txt
        | ((.*[-_.])?(config|manifest|metadata|schema|statistics|stats)|info|meta)\.json
        | .*\.xml",
    )
});

/// What `load_dataset` leaves in a `cache_dir`: a copy of other files' rows, under a version and a hash.
static IN_CACHE: LazyLock<Regex> = LazyLock::new(|| regex(r".*/\d+\.\d+\.\d+/[0-9a-f]{16,}/[^/]*\.arrow"));

fn regex(file: &str) -> Regex {
    Regex::new(&format!("(?ix)^(?:{file})$")).expect("the pattern is valid")
}

pub(super) fn file_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// The name up to its extension, and the extension in lower case. Compression counts as neither.
pub(super) fn stem_and_extension(name: &str) -> (&str, String) {
    let (name, _) = Compression::split(name);
    match name.rsplit_once('.').filter(|(_, extension)| !extension.contains('/')) {
        Some((stem, extension)) => (stem, extension.to_lowercase()),
        None => (name, String::new()),
    }
}

impl FileKind {
    pub(super) fn of(name: &str) -> Self {
        let (_, extension) = stem_and_extension(name);
        let is_among = |extensions: &str| extensions.split(' ').any(|known| known == extension);
        let listed = |table: &[(&'static str, &str)]| {
            table.iter().find(|(_, extensions)| is_among(extensions)).map(|&(what, _)| what)
        };
        if let Some(format) = Format::of_extension(&extension) {
            Self::Rows(format)
        } else if extension == "zip" {
            Self::Zip
        } else if let Some(what) = listed(&UNREADABLE) {
            Self::Unreadable(what)
        } else if let Some(what) = listed(&MEDIA) {
            Self::Media(what)
        } else if is_among(COMPANIONS) {
            Self::Other
        } else {
            let file = file_name(name).to_lowercase();
            let format = |suffix: &str| Format::of_extension(suffix.split(['-', '_']).next()?);
            match file.split('.').skip(1).find_map(format) {
                Some(format) => Self::Suffixed(format),
                None if Compression::split(name).1.is_some() => Self::Unreadable("an unnamed format"),
                None => Self::Other,
            }
        }
    }

    pub(super) fn format(self) -> Option<Format> {
        match self {
            Self::Rows(format) | Self::Suffixed(format) => Some(format),
            _ => None,
        }
    }

    /// Why a file of this kind gives no rows.
    pub(super) fn why_not_read(self) -> String {
        match self {
            Self::Unreadable(what) => {
                format!("it is in {what}, which is not read; convert it to JSON Lines or Parquet")
            }
            Self::Media(what) => format!("it holds {what}, and only text can be trained on"),
            _ => format!("its name must end in {}", Format::EXTENSIONS),
        }
    }
}

/// Returns the format of a single file, or `None` if its name tells nothing.
pub(crate) fn format_of(name: &str) -> Result<Option<Format>> {
    match FileKind::of(name) {
        FileKind::Zip => bail!("{name} is an archive; unpack it, and name a file from it"),
        kind @ (FileKind::Unreadable(_) | FileKind::Media(_)) => bail!("{name}: {}", kind.why_not_read()),
        kind => Ok(kind.format()),
    }
}

/// Whether the file describes or duplicates data, and is not data itself.
pub(super) fn is_side_file(name: &str) -> bool {
    NEVER_DATA.is_match(file_name(name)) || IN_CACHE.is_match(name)
}

/// Whether the file may hold rows, in a supported format or not.
pub(super) fn looks_like_data(name: &str) -> bool {
    !matches!(FileKind::of(name), FileKind::Media(_) | FileKind::Other) && !is_side_file(name)
}

/// Returns the `names` that look like data in the context of the others. Images and their captions are refused.
pub(super) fn data_among<'a>(names: &[&'a str]) -> Result<Vec<&'a str>> {
    let mut data: Vec<&str> = names.iter().copied().filter(|name| looks_like_data(name)).collect();
    let media: Vec<&str> =
        names.iter().copied().filter(|name| matches!(FileKind::of(name), FileKind::Media(_))).collect();
    if let Some(first) = media.first() {
        // A text file beside a PDF is its extracted text, and not a caption.
        let pictured =
            media.iter().map(|name| stem_and_extension(name)).filter(|(_, extension)| extension != "pdf");
        let stems: HashSet<&str> = pictured.map(|(stem, _)| stem).collect();
        let is_caption = |name: &&str| {
            let (stem, extension) = stem_and_extension(name);
            extension == "txt" && stems.contains(stem) || extension != "json" && file_name(stem) == "metadata"
        };
        if data.is_empty() || data.iter().any(is_caption) {
            bail!("{first}: {}", FileKind::of(first).why_not_read());
        }
    }
    let usual = data.iter().filter(|name| !SELDOM_DATA.is_match(file_name(name)));
    let extensions: HashSet<String> = usual.map(|name| stem_and_extension(name).1).collect();
    data.retain(|name| extensions.is_empty() || extensions.contains(&stem_and_extension(name).1));
    Ok(data)
}

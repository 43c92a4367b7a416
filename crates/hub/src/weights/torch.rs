//! The two containers that `torch.save` writes. Both hold a pickle, in which a tensor is a view of a
//! storage, and the storages' bytes uncompressed.
//!
//! - Zip (PyTorch 1.6 on): `NAME/data.pkl`, and `NAME/data/KEY` for each storage.
//! - Legacy: pickles of a magic number, a version, system facts, the object and the storages' keys;
//!   then for each key an element count in eight bytes, and the elements.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Object, Pickle};
use super::{ElementType, StoredTensor, TRUNCATED};

/// The bytes of each storage in the file, by key.
type Storages = HashMap<String, Range<u64>>;

/// Views of more dimensions than any layer has are refused.
const MAX_DIMENSIONS: usize = 8;
/// A pickle can repeat a tensor in four bytes. The largest models have about a thousand.
const MAX_TENSORS: usize = 20_000;
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub(super) fn index(file: &File) -> Result<Vec<(String, StoredTensor)>> {
    let mut start = [0; 32];
    file.read_exact_at(&mut start, 0).context(TRUNCATED)?;
    let (views, storages) = if start.starts_with(b"PK") {
        open_zip(file)?
    } else if start.windows(LEGACY_MAGIC.len()).any(|bytes| bytes == LEGACY_MAGIC) {
        open_legacy(file)?
    } else {
        bail!("it was not written by torch.save");
    };
    let file_len = file.metadata()?.len();
    ensure!(storages.values().all(|bytes| bytes.end <= file_len), TRUNCATED);
    let place = |(name, view): (String, View)| {
        let stored = view.place(&storages).with_context(|| format!("`{name}` lies outside its storage"))?;
        Ok((name, stored))
    };
    views.into_iter().map(place).collect()
}

fn open_zip(file: &File) -> Result<(Vec<(String, View)>, Storages)> {
    let mut archive = ZipArchive::new(BufReader::new(file)).context(TRUNCATED)?;
    let (mut views, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let mut entry = archive.by_index_raw(index).context(TRUNCATED)?;
        let name = entry.name()?.split_once('/').unwrap_or_default().1.to_owned();
        ensure!(
            entry.compression() == CompressionMethod::Stored,
            "it was compressed after it was saved: load it in PyTorch and save it again"
        );
        if let Some(key) = name.strip_prefix("data/") {
            let start = entry.data_start().context(TRUNCATED)?;
            storages.insert(key.to_owned(), start..start.saturating_add(entry.size()));
        } else if name == "data.pkl" {
            views = Some(state_dict(&Pickle::read(&mut entry)?)?);
        } else if name == "byteorder" {
            ensure!(std::io::read_to_string(entry.take(16))? == "little", "it is not little-endian");
        }
    }
    Ok((views.context("it is a zip archive, but not one written by torch.save")?, storages))
}

fn open_legacy(file: &File) -> Result<(Vec<(String, View)>, Storages)> {
    let mut reader = BufReader::new(file);
    for _magic_version_and_system in 0..3 {
        Pickle::read(&mut reader)?;
    }
    let views = state_dict(&Pickle::read(&mut reader)?)?;
    let keys = Pickle::read(&mut reader)?;
    let sizes: HashMap<&str, u64> =
        views.iter().map(|(_, view)| (view.key.as_str(), view.element_size())).collect();
    let (mut storages, mut at) = (Storages::new(), reader.stream_position()?);
    for &key in keys.items(keys.root()).context(TRUNCATED)? {
        let key = keys.text(key).context(TRUNCATED)?;
        let mut count = [0; 8];
        file.read_exact_at(&mut count, at).context(TRUNCATED)?;
        let bytes = u64::from_le_bytes(count).saturating_mul(*sizes.get(key).context(NOT_A_STATE_DICT)?);
        let end = (at + 8).saturating_add(bytes);
        storages.insert(key.to_owned(), at + 8..end);
        at = end;
    }
    Ok((views, storages))
}

const NOT_A_STATE_DICT: &str = "it holds something other than named tensors: save the model's state_dict()";

fn state_dict(pickle: &Pickle) -> Result<Vec<(String, View)>> {
    let Object::Dict(entries) = &pickle[pickle.root()] else { bail!(NOT_A_STATE_DICT) };
    ensure!(entries.len() <= MAX_TENSORS, "it holds more than {MAX_TENSORS} tensors");
    let entry = |&(name, tensor)| Some((pickle.text(name)?.to_owned(), View::of(pickle, tensor)?));
    entries.iter().map(entry).collect::<Option<_>>().context(NOT_A_STATE_DICT)
}

/// A tensor as the pickle describes it. `offset` and `strides` count elements.
struct View {
    key: String,
    element_type: ElementType,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl View {
    /// Reads `_rebuild_tensor_v2(("storage", TYPE, KEY, ...), OFFSET, SHAPE, STRIDES, ...)`.
    fn of(pickle: &Pickle, mut tensor: usize) -> Option<Self> {
        if let ("torch._utils._rebuild_parameter", &[inner, ..]) = pickle.call(tensor)? {
            tensor = inner;
        }
        let ("torch._utils._rebuild_tensor_v2", &[storage, offset, shape, strides, ..]) =
            pickle.call(tensor)?
        else {
            return None;
        };
        let &[_, storage_type, key, ..] = pickle.items(storage)? else { return None };
        let element_type = match pickle.text(storage_type)?.strip_prefix("torch.")?.strip_suffix("Storage")? {
            "Float" => ElementType::F32,
            "Half" => ElementType::F16,
            "BFloat16" => ElementType::BF16,
            "Double" => ElementType::F64,
            "Long" => ElementType::I64,
            "Int" => ElementType::I32,
            "Short" => ElementType::I16,
            "Char" => ElementType::I8,
            "Byte" => ElementType::U8,
            "Bool" => ElementType::BOOL,
            _ => return None,
        };
        let sizes = |tuple| -> Option<Vec<usize>> {
            let items = pickle.items(tuple).filter(|items| items.len() <= MAX_DIMENSIONS)?;
            items.iter().map(|&item| pickle.size(item)).collect()
        };
        let (shape, strides) = (sizes(shape)?, sizes(strides)?);
        let (key, offset) = (pickle.text(key)?.to_owned(), pickle.size(offset)?);
        (shape.len() == strides.len()).then_some(Self { key, element_type, offset, shape, strides })
    }

    fn element_size(&self) -> u64 {
        self.element_type.bitsize() as u64 / 8
    }

    /// Returns `None` if the view reaches past its storage, or has more elements than the storage.
    fn place(self, storages: &Storages) -> Option<StoredTensor> {
        let bytes = storages.get(&self.key)?;
        let capacity = usize::try_from((bytes.end - bytes.start) / self.element_size()).ok()?;
        let (mut len, mut last, mut row_major) = (1usize, self.offset, true);
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            row_major &= size == 1 || stride == len;
            last = last.checked_add(size.saturating_sub(1).checked_mul(stride)?)?;
            len = len.checked_mul(size.max(1))?;
        }
        let is_empty = self.shape.contains(&0);
        let fits = if is_empty { self.offset <= capacity } else { last < capacity && len <= capacity };
        fits.then(|| StoredTensor {
            first_byte: bytes.start + self.offset as u64 * self.element_size(),
            shape: self.shape,
            element_type: self.element_type,
            strides: (!row_major).then_some(self.strides),
        })
    }
}

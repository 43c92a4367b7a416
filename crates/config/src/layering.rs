//! Merges the flags of the command line and of the configuration files.
//!
//! Values are validated only after the layers are merged, so the command line can override a refused value in a
//! shared file.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::Method;
use crate::compat::deepspeed::DeepSpeedFile;
use crate::compat::{nested, presets};
use crate::flags::{self, Flag, Key, Kind, key};
use crate::values::{FlagValues, Layer};

pub(crate) const MAX_UNKNOWN_KEYS: usize = 10;

/// The flags as the user wrote them, before validation.
#[derive(Default)]
pub struct RawFlags {
    method: Method,
    entries: BTreeMap<&'static str, Entry>,
    /// An error message for each key that names no flag of the command.
    unknown_keys: Vec<String>,
    /// Keys that are no flags, or that another key outranks, and that have no effect.
    idle_keys: Vec<String>,
    deepspeed: Option<DeepSpeedFile>,
    /// The variables under `env:` in the `--config` file.
    pub environment: Vec<(String, String)>,
    /// accelerate's default configuration file, if it was read.
    pub default_file: Option<PathBuf>,
}

struct Entry {
    raw: Value,
    layer: Layer,
    file: Option<PathBuf>,
}

impl RawFlags {
    pub fn new(method: Method, mut command_line: Vec<(&'static Flag, Value)>) -> Result<Self> {
        let mut flags = Self { method, ..Self::default() };
        // Before SCRIPT, the parser takes the flags of every command.
        for (flag, _) in command_line.extract_if(.., |(flag, _)| !flag.is_taken_by(method)) {
            let hint = flags::hint(flag.name, "--", method);
            flags.unknown_keys.push(format!("unknown flag --{}; {hint}", flag.name));
        }
        flags.add(command_line, Layer::CommandLine, None)?;
        Ok(flags)
    }

    /// Adds all files and nested objects that the flags name. `default_file` is read if there is no `--config_file`.
    pub fn with_files(mut self, default_file: Option<PathBuf>) -> Result<Self> {
        if let Some(path) = self.text(key::config).map(PathBuf::from) {
            let mut keys = read_mapping(&path).context("--config")?;
            if let Some(variables) = keys.shift_remove("env") {
                self.environment =
                    environment(variables).with_context(|| format!("env: in {}", path.display()))?;
            }
            self.add_mapping(keys, "", Layer::TrainerFile, Some(&path))?;
        }
        let mut accelerate_file = self.text(key::config_file).map(PathBuf::from);
        // accelerate, too, ignores its default file when the CPU is asked for.
        if accelerate_file.is_none() && !self.is_on(key::use_cpu) {
            accelerate_file = default_file.filter(|path| path.is_file());
            self.default_file.clone_from(&accelerate_file);
        }
        if let Some(path) = accelerate_file {
            let keys = presets::read(&path).unwrap_or_else(|| read_mapping(&path));
            let keys = keys.context("--config_file or --accelerate_config")?;
            self.add_mapping(keys, "", Layer::AccelerateFile, Some(&path))?;
        }
        for object in nested::OBJECTS {
            self.unpack(object)?;
        }
        self.read_deepspeed_file()?;
        Ok(self)
    }

    /// Replaces a nested object with the flags that its keys stand for. As in TRL, they win over the same flags
    /// beside it.
    fn unpack(&mut self, object: &nested::Object) -> Result<()> {
        let Some(Entry { raw, layer, file }) = self.entries.remove(object.flag) else { return Ok(()) };
        if flags::is_unset(&raw) {
            return Ok(());
        }
        let place = file.as_ref().map_or(String::new(), |file| format!(" in {}", file.display()));
        let flag = flags::all().find(|flag| flag.name == object.flag).expect("each object has a flag");
        let is_given = |flag: &Flag| self.entries.contains_key(flag.name);
        let unpacked =
            object_or_file(flag, &raw).and_then(|keys| object.unpack(keys, is_given, &mut self.idle_keys));
        let given = unpacked.with_context(|| format!("--{}{place}", object.flag))?;
        self.add(given, layer, file.as_deref())
    }

    /// The trainer's `--deepspeed` wins over accelerate's `--deepspeed_config_file`, as in transformers.
    fn read_deepspeed_file(&mut self) -> Result<()> {
        for flag in [key::deepspeed, key::deepspeed_config_file] {
            let Some(raw) = self.raw(flag).cloned() else { continue };
            let Some(mut entry) = self.entries.remove(flag.name).filter(|_| !flags::is_unset(&raw)) else {
                continue;
            };
            // The JSON itself is not kept, since it may hold a logger's key.
            let name = path_in(&raw).unwrap_or("DeepSpeed's configuration").to_owned();
            if self.deepspeed.is_some() {
                self.idle_keys.push(format!("--{}", flag.name));
            } else {
                let keys = object_or_file(flag, &raw).with_context(|| format!("--{}", flag.name))?;
                let turns_on = flag.name == key::deepspeed.name;
                self.deepspeed = Some(DeepSpeedFile::new(name.clone(), keys, entry.layer, turns_on));
            }
            entry.raw = name.into();
            self.entries.insert(flag.name, entry);
        }
        Ok(())
    }

    /// Parses and checks every value. The error has a line for each flag at fault.
    pub fn validate(&self) -> Result<FlagValues> {
        let (mut values, mut errors) = (FlagValues::new(self.method), self.unknown_keys.clone());
        for (flag, entry) in
            flags::of(self.method).filter_map(|flag| Some((flag, self.entries.get(flag.name)?)))
        {
            match flag.validate(&entry.raw) {
                Ok(value) => values.insert(flag, value, entry.layer),
                Err(error) => {
                    errors.push(format!("{} {error}", quote(flag, &entry.raw, entry.file.as_deref())))
                }
            }
        }
        match errors.as_slice() {
            [] => {}
            [error] => bail!("{error}"),
            _ => bail!("{} flags cannot be used as given:\n  {}", errors.len(), errors.join("\n  ")),
        }
        values.idle_keys.clone_from(&self.idle_keys);
        if let Some(file) = &self.deepspeed {
            file.apply(&mut values)?;
        }
        Ok(values)
    }

    /// Returns a value as it was written. This is the only way to a secret, which [`FlagValues`] does not hold.
    pub(crate) fn text<T>(&self, key: &Key<T>) -> Option<&str> {
        self.raw(key)?.as_str()
    }

    fn is_on(&self, key: &Key<bool>) -> bool {
        self.raw(key).is_some_and(|raw| key.kind.parse(raw).is_ok_and(|on| on == true))
    }

    fn raw<T>(&self, key: &Key<T>) -> Option<&Value> {
        key.mark_read();
        self.entries.get(key.name).map(|entry| &entry.raw)
    }

    fn add_mapping(
        &mut self,
        keys: Map<String, Value>,
        prefix: &str,
        layer: Layer,
        file: Option<&Path>,
    ) -> Result<()> {
        let place = file.map_or("on the command line".to_owned(), |file| format!("in {}", file.display()));
        let mut found: Vec<(&Flag, Value)> = Vec::new();
        for (written, raw) in &keys {
            let name = format!("{prefix}{}", written.strip_prefix(prefix).unwrap_or(written));
            let Some(flag) = flags::find(&name).filter(|flag| flag.is_taken_by(self.method)) else {
                // A file that is no configuration at all has thousands of keys, and each hint takes a search.
                ensure!(
                    self.unknown_keys.len() < MAX_UNKNOWN_KEYS,
                    "{}\n  and more",
                    self.unknown_keys.join("\n  ")
                );
                let hint = flags::hint(&name, "", self.method);
                self.unknown_keys.push(format!("unknown key {written:?} {place}; {hint}"));
                continue;
            };
            let is_nested_group = matches!(flag.kind, Kind::Group(_)) && !prefix.is_empty();
            let is_read_earlier = flag.name == key::config.name
                || (flag.name == key::config_file.name && layer == Layer::AccelerateFile);
            ensure!(!is_nested_group && !is_read_earlier, "{written} cannot be given {place}");
            // A file that has served several releases may give a flag under an old name too, which TRL drops.
            if let Some(current) =
                keys.get(flag.name).filter(|value| written != flag.name && !value.is_null())
            {
                self.idle_keys.extend((current != raw).then(|| format!("{written} beside {}", flag.name)));
                continue;
            }
            let clashes = found.iter().any(|(other, value)| other.name == flag.name && value != raw);
            ensure!(
                !clashes,
                "{} is given twice {place}, once as {written}, with different values",
                flag.name
            );
            // Generated files write null for what is unset.
            if !raw.is_null() || flag.kind == Kind::Limit {
                found.push((flag, raw.clone()));
            }
        }
        self.add(found, layer, file)
    }

    fn add(
        &mut self,
        mut values: Vec<(&'static Flag, Value)>,
        layer: Layer,
        file: Option<&Path>,
    ) -> Result<()> {
        // Groups go first, so that a flag given by itself wins over the same key in its group.
        values.sort_by_key(|(flag, _)| !holds_other_flags(flag));
        for (flag, raw) in values {
            match (flag.kind, raw) {
                (Kind::Group(_), raw) if flags::is_unset(&raw) => {}
                (Kind::Group(prefix), ref raw) if let Some(path) = path_in(raw) => {
                    let keys = read_mapping(path.as_ref()).with_context(|| format!("--{}", flag.name))?;
                    self.add_mapping(keys, prefix, layer, Some(path.as_ref()))?;
                }
                (Kind::Group(prefix), raw) if let Ok(Value::Object(keys)) = flag.kind.parse(&raw) => {
                    self.add_mapping(keys, prefix, layer, file)?;
                }
                (kind, raw)
                    if flag.name == key::deepspeed_config.name
                        && let Ok(Value::Object(keys)) = kind.parse(&raw) =>
                {
                    self.add_mapping(without_auto(keys), "", layer, file)?;
                }
                (_, raw) if flag.name == key::deepspeed_config.name && path_in(&raw).is_some() => {
                    self.add(vec![(key::deepspeed, raw)], layer, file)?;
                }
                (_, raw) if self.entries.get(flag.name).is_none_or(|entry| entry.layer <= layer) => {
                    self.entries.insert(flag.name, Entry { raw, layer, file: file.map(Path::to_owned) });
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Whether the keys of the flag's value are flags themselves, which take its place.
pub(crate) fn holds_other_flags(flag: &Flag) -> bool {
    matches!(flag.kind, Kind::Group(_))
        || flag.name == key::deepspeed_config.name
        || nested::OBJECTS.iter().any(|object| object.flag == flag.name)
}

/// Returns the text of a value that is not JSON.
fn path_in(raw: &Value) -> Option<&str> {
    raw.as_str().filter(|text| !text.trim_start().starts_with('{'))
}

fn object_or_file(flag: &Flag, raw: &Value) -> Result<Map<String, Value>> {
    // An error would show the path, which may be no path but a token.
    let is_named_like_a_file = |path: &str| [".json", ".yaml", ".yml"].iter().any(|end| path.ends_with(end));
    let may_be_shown =
        |path: &&str| !flag.may_hold_secret || is_named_like_a_file(path) || Path::new(path).exists();
    match path_in(raw).filter(may_be_shown) {
        Some(path) => read_mapping(path.as_ref()),
        None => match Kind::Object.parse(raw) {
            Ok(Value::Object(keys)) => Ok(keys),
            _ => bail!("it must be a file, or {}", Kind::Object.describe()),
        },
    }
}

/// In DeepSpeed's settings, `auto` leaves the choice to the trainer's own flag, as if the key were not there.
fn without_auto(mut keys: Map<String, Value>) -> Map<String, Value> {
    keys.retain(|name, value| value != "auto" && !(name == key::gradient_clipping.name && value == "none"));
    keys
}

/// Shows a flag and its value as the user wrote them, for an error message.
fn quote(flag: &Flag, raw: &Value, file: Option<&Path>) -> String {
    let value = match raw {
        _ if flag.may_hold_secret => String::new(),
        // A nested object may be long, and may hold a token.
        Value::Object(_) => String::new(),
        Value::Array(items) if items.iter().any(Value::is_object) => String::new(),
        Value::String(text) if text.starts_with('{') => String::new(),
        Value::String(text) if !text.is_empty() => format!(" {}", text.escape_debug()),
        _ => format!(" {raw}"),
    };
    match file {
        Some(file) => {
            format!("{}{}{value} in {}", flag.name, if value.is_empty() { "" } else { ":" }, file.display())
        }
        None => format!("--{}{value}", flag.name),
    }
}

/// Reads YAML, and so JSON too.
fn read_mapping(path: &Path) -> Result<Map<String, Value>> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    // `no`, `007` and `.inf` stay text until their flag parses them. A snippet in an error could show a token.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: serde_saphyr::options::NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        // As in Python's readers, and as on the command line.
        duplicate_keys: serde_saphyr::options::DuplicateKeyPolicy::LastWins,
    };
    match serde_saphyr::from_reader_with_options(file, options)
        .with_context(|| format!("cannot read {}", path.display()))?
    {
        Value::Object(keys) => Ok(keys),
        Value::Null => Ok(Map::new()),
        _ => bail!("{} must hold lines of the form `flag: value`", path.display()),
    }
}

fn environment(variables: Value) -> Result<Vec<(String, String)>> {
    let variables = match variables {
        Value::Object(variables) => variables,
        Value::Null => Map::new(),
        _ => bail!("it must hold lines of the form `NAME: value`"),
    };
    let variable = |(name, value): (String, Value)| {
        let text = flags::scalar_text(&value).with_context(|| format!("{name} must be text or a number"))?;
        let is_valid = !name.is_empty() && !name.contains(['=', '\0']) && !text.contains('\0');
        ensure!(is_valid, "{name:?} cannot be an environment variable");
        Ok((name, text))
    };
    variables.into_iter().map(variable).collect()
}

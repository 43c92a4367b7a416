//! Merges the flags of the command line and of the configuration files.
//!
//! Values are validated only after the layers are merged, so the command line can override a refused value in a
//! shared file.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::flags::{self, Flag, Key, Kind, key};
use crate::values::{FlagValues, Layer};

const MAX_UNKNOWN_KEYS: usize = 10;

/// The flags as the user wrote them, before validation.
#[derive(Default)]
pub struct RawFlags {
    entries: BTreeMap<&'static str, Entry>,
    /// An error message for each key that names no flag.
    unknown_keys: Vec<String>,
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
    pub fn new(command_line: Vec<(&'static Flag, Value)>) -> Result<Self> {
        let mut flags = Self::default();
        flags.add(command_line, Layer::CommandLine, None)?;
        Ok(flags)
    }

    /// Adds the files of `--config` and `--config_file`. `default_file` is read if there is no `--config_file`.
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
            let keys = read_mapping(&path).context("--config_file")?;
            self.add_mapping(keys, "", Layer::AccelerateFile, Some(&path))?;
        }
        Ok(self)
    }

    /// Parses and checks every value. The error has a line for each flag at fault.
    pub fn validate(&self) -> Result<FlagValues> {
        let (mut values, mut errors) = (FlagValues::default(), self.unknown_keys.clone());
        for (flag, entry) in flags::all().filter_map(|flag| Some((flag, self.entries.get(flag.name)?))) {
            match flag.validate(&entry.raw) {
                Ok(value) => values.insert(flag, value, entry.layer),
                Err(error) => {
                    errors.push(format!("{} {error}", quote(flag, &entry.raw, entry.file.as_deref())))
                }
            }
        }
        match errors.as_slice() {
            [] => Ok(values),
            [error] => bail!("{error}"),
            _ => bail!("{} flags cannot be used as given:\n  {}", errors.len(), errors.join("\n  ")),
        }
    }

    /// Returns a value as it was written. This is the only way to a secret, which [`FlagValues`] does not hold.
    pub(crate) fn text<T>(&self, key: &Key<T>) -> Option<&str> {
        self.raw(key)?.as_str()
    }

    pub(crate) fn is_on(&self, key: &Key<bool>) -> bool {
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
        for (written, raw) in keys {
            let name = format!("{prefix}{}", written.strip_prefix(prefix).unwrap_or(&written));
            let Some(flag) = flags::find(&name) else {
                // A file that is no configuration at all has thousands of keys, and each hint takes a search.
                ensure!(
                    self.unknown_keys.len() < MAX_UNKNOWN_KEYS,
                    "{}\n  and more",
                    self.unknown_keys.join("\n  ")
                );
                let hint = flags::nearest(&name)
                    .map_or("leave it out".into(), |near| format!("did you mean {near}?"));
                self.unknown_keys.push(format!("unknown key {written:?} {place}; {hint}"));
                continue;
            };
            let is_nested_group = matches!(flag.kind, Kind::Group(_)) && !prefix.is_empty();
            let is_read_earlier = flag.name == key::config.name
                || (flag.name == key::config_file.name && layer == Layer::AccelerateFile);
            ensure!(!is_nested_group && !is_read_earlier, "{written} cannot be given {place}");
            let clashes = found.iter().any(|(other, value)| other.name == flag.name && *value != raw);
            ensure!(
                !clashes,
                "{} is given twice {place}, once as {written}, with different values",
                flag.name
            );
            // Generated files write null for what is unset.
            if !raw.is_null() || flag.kind == Kind::Limit {
                found.push((flag, raw));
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
                (Kind::Group(_), Value::String(text)) if text.is_empty() => {}
                (Kind::Group(prefix), Value::String(path)) if !path.trim_start().starts_with('{') => {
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
    matches!(flag.kind, Kind::Group(_)) || flag.name == key::deepspeed_config.name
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

//! The value of every flag, gathered from the command line and the configuration files.
//!
//! Values are judged only after the layers are merged, so the command line can put right what a shared
//! file asks for.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::compat::deepspeed;
use crate::flags::{self, Fate, Flag, Kind};

const MOST_UNKNOWN_KEYS: usize = 10;

/// Where a value came from. A later layer wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Layer {
    Script,
    AccelerateFile,
    TrainerFile,
    CommandLine,
}

/// The flags that were given, each with a value of its type that the table allows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    given: BTreeMap<String, (Value, Layer)>,
}

impl Settings {
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let flag = flags::find(name).with_context(|| format!("--{name} is not in the table"))?;
        serde_json::from_value(self.value(flag)).with_context(|| format!("--{name}"))
    }

    /// `None` if the flag was not given.
    pub fn layer(&self, name: &str) -> Option<Layer> {
        self.given.get(name).map(|given| given.1)
    }

    pub fn value(&self, flag: &Flag) -> Value {
        self.given.get(flag.name).map_or_else(|| flag.default_value(), |given| given.0.clone())
    }

    /// Every flag that is not refused and is safe to publish.
    pub fn effective(&self) -> Map<String, Value> {
        let shown =
            || flags::all().filter(|flag| flag.fate != Fate::Refused && !matches!(flag.kind, Kind::Secret));
        let value = |flag: &Flag| match flag.kind {
            Kind::Group(prefix) => shown()
                .filter(|member| member.name != flag.name)
                .filter_map(|member| Some((member.name.strip_prefix(prefix)?, self.value(member))))
                .collect(),
            _ => self.value(flag),
        };
        shown().map(|flag| (flag.name.to_owned(), value(flag))).collect()
    }

    /// Gives a flag that nothing else has set the default of the script that was named.
    pub fn set_script_default(&mut self, name: &str, value: &str) {
        self.given.insert(name.to_owned(), (value.into(), Layer::Script));
    }
}

/// Settings while they are being gathered.
#[derive(Default)]
pub struct Draft {
    entries: BTreeMap<&'static str, Entry>,
    /// A complaint for each key that names no flag.
    unknown: Vec<String>,
    /// The `env:` of `--config`.
    pub environment: Vec<(String, String)>,
    /// The default configuration, if it was read.
    pub unnamed_file: Option<PathBuf>,
}

struct Entry {
    raw: Value,
    layer: Layer,
    file: Option<PathBuf>,
}

impl Draft {
    /// Takes the flags of the command line and reads the files that they name. `default_file` stands in
    /// for `--config_file`.
    pub fn gather(typed: Vec<(&'static Flag, Value)>, default_file: Option<PathBuf>) -> Result<Self> {
        let mut draft = Self::default();
        draft.add(typed, Layer::CommandLine, None)?;
        if let Some(path) = draft.path("config") {
            let mut keys = read_mapping(&path).context("--config")?;
            if let Some(variables) = keys.shift_remove("env") {
                draft.environment =
                    environment(variables).with_context(|| format!("env: in {}", path.display()))?;
            }
            draft.add_mapping(keys, "", Layer::TrainerFile, Some(&path))?;
        }
        let mut accelerate_file = draft.path("config_file");
        // accelerate, too, leaves its default file alone when the CPU is asked for.
        if accelerate_file.is_none() && !draft.is_on("use_cpu") {
            accelerate_file = default_file.filter(|path| path.is_file());
            draft.unnamed_file.clone_from(&accelerate_file);
        }
        if let Some(path) = accelerate_file {
            let keys = read_mapping(&path).context("--config_file")?;
            draft.add_mapping(keys, "", Layer::AccelerateFile, Some(&path))?;
        }
        Ok(draft)
    }

    /// Types every value. The error has a line for each flag at fault.
    pub fn judge(&self) -> Result<Settings> {
        let (mut given, mut faults) = (BTreeMap::new(), self.unknown.clone());
        for (flag, entry) in flags::all().filter_map(|flag| Some((flag, self.entries.get(flag.name)?))) {
            match flag.judge(&entry.raw) {
                Ok(value) => drop(given.insert(flag.name.to_owned(), (value, entry.layer))),
                Err(fault) => {
                    faults.push(format!("{} {fault}", quote(flag, &entry.raw, entry.file.as_deref())))
                }
            }
        }
        match faults.as_slice() {
            [] => Ok(Settings { given }),
            [fault] => bail!("{fault}"),
            _ => bail!("{} flags cannot be used as given:\n  {}", faults.len(), faults.join("\n  ")),
        }
    }

    /// As it was written. This is the only way to a secret, which [`Settings`] does not hold.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.entries.get(name)?.raw.as_str()
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.text(name).map(PathBuf::from)
    }

    fn is_on(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| Kind::Switch.parse(&entry.raw).is_ok_and(|on| on == true))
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
        for (key, raw) in keys {
            let name = format!("{prefix}{}", key.strip_prefix(prefix).unwrap_or(&key));
            let Some(flag) = flags::find(&name) else {
                // A file that is no configuration at all has thousands, and each hint takes a search.
                ensure!(self.unknown.len() < MOST_UNKNOWN_KEYS, "{}\n  and more", self.unknown.join("\n  "));
                let hint = flags::nearest(&name)
                    .map_or("leave it out".into(), |near| format!("did you mean {near}?"));
                self.unknown.push(format!("unknown key {key:?} {place}; {hint}"));
                continue;
            };
            let nests = matches!(flag.kind, Kind::Group(_)) && !prefix.is_empty();
            let comes_late =
                flag.name == "config" || (flag.name == "config_file" && layer == Layer::AccelerateFile);
            ensure!(!nests && !comes_late, "{key} cannot be given {place}");
            let clashes = found.iter().any(|(other, value)| other.name == flag.name && *value != raw);
            ensure!(!clashes, "{} is given twice {place}, once as {key}, with different values", flag.name);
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
        values.sort_by_key(|(flag, _)| !matches!(flag.kind, Kind::Group(_)) && flag.name != deepspeed::GROUP);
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
                    if flag.name == deepspeed::GROUP
                        && let Ok(Value::Object(keys)) = kind.parse(&raw) =>
                {
                    self.add_mapping(deepspeed::decided(keys), "", layer, file)?;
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

/// A flag and its value, as the user wrote them.
fn quote(flag: &Flag, raw: &Value, file: Option<&Path>) -> String {
    let value = match raw {
        _ if flags::is_secret(flag.name) => String::new(),
        // A nested object may be long, and may hold a token.
        Value::Object(_) => String::new(),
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
    // `no`, `007` and `.inf` stay words until their flag says what they are. A snippet could show a key.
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
        let text = match value {
            Value::String(text) => text,
            Value::Bool(_) | Value::Number(_) => value.to_string(),
            _ => bail!("{name} must be text or a number"),
        };
        let is_valid = !name.is_empty() && !name.contains(['=', '\0']) && !text.contains('\0');
        ensure!(is_valid, "{name:?} cannot be an environment variable");
        Ok((name, text))
    };
    variables.into_iter().map(variable).collect()
}

//! A partial fine-tune: regular expressions choose the parameters that do not train.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use regex::bytes::RegexBuilder;

use crate::decoder::Decoder;
use crate::layers::head::HEAD_WEIGHT;
use crate::params::Registry;
use crate::spec::ModelSpec;

impl Decoder {
    /// A parameter trains unless it matches one of `frozen`, or there are `unfrozen` and it matches none of those.
    pub fn partly_frozen(spec: ModelSpec, frozen: &[String], unfrozen: &[String]) -> Result<Self> {
        let whole = Self::new(spec);
        let mut names = whole.matching("--frozen_parameters", frozen)?;
        if !unfrozen.is_empty() {
            let trained = whole.matching("--unfrozen_parameters", unfrozen)?;
            names.extend(
                whole.parameters.iter().map(|p| p.name.clone()).filter(|name| !trained.contains(name)),
            );
        }
        let decoder = Self::declare(whole.spec, Registry { frozen: names, ..Registry::default() });
        ensure!(
            decoder.parameters.iter().any(|parameter| parameter.trainable),
            "--frozen_parameters leaves nothing to train; make its patterns narrower"
        );
        Ok(decoder)
    }

    /// Nothing trains.
    pub fn frozen(spec: ModelSpec) -> Self {
        let whole = Self::new(spec);
        let frozen = whole.parameters.iter().map(|parameter| parameter.name.clone()).collect();
        Self::declare(whole.spec, Registry { frozen, ..Registry::default() })
    }

    /// Returns the names that have a match of any pattern. A tied embedding also goes by the head's name.
    fn matching(&self, flag: &str, patterns: &[String]) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for pattern in patterns {
            let regex = RegexBuilder::new(pattern).unicode(false).build();
            let regex =
                regex.with_context(|| format!("{flag} {pattern} cannot be used as a regular expression"))?;
            let is_match = |name: &str| regex.is_match(name.as_bytes());
            let matches = self.parameters.iter().zip(0..).filter(|(parameter, index)| {
                let is_tied_head = self.tied_parameter() == Some(*index) && is_match(HEAD_WEIGHT);
                parameter.trainable && (is_match(&parameter.name) || is_tied_head)
            });
            let matches: Vec<String> = matches.map(|(parameter, _)| parameter.name.clone()).collect();
            let of_unit = |unit| self.parameters.iter().find(|p| p.unit == unit).map_or("", |p| &p.name);
            ensure!(
                !matches.is_empty(),
                "{flag} {pattern} matches no parameter that can train; they have names such as {}, {} and {HEAD_WEIGHT}",
                of_unit(0),
                of_unit(self.num_blocks())
            );
            names.extend(matches);
        }
        Ok(names)
    }
}

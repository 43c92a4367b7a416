//! Floats in JSON, which has no NaN or infinity.
//!
//! Those are written as `{"$float": "NaN"}`, and likewise with `Infinity` and `-Infinity`. The submodules are for
//! `#[serde(with)]`.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

pub(crate) const TAG: &str = "$float";

/// `x` as a JSON value from which it can be recovered, finite or not.
pub(crate) fn to_json(x: f64) -> Value {
    match x {
        f64::INFINITY => json!({TAG: "Infinity"}),
        f64::NEG_INFINITY => json!({TAG: "-Infinity"}),
        _ if x.is_nan() => json!({TAG: "NaN"}),
        _ => x.into(),
    }
}

/// The inverse of [`to_json`].
pub(crate) fn from_json(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.get(TAG)?.as_str()?.parse().ok())
}

struct Float(f64);

impl<'de> Deserialize<'de> for Float {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from_json(&Value::deserialize(from)?).map(Float).ok_or_else(|| de::Error::custom("not a number"))
    }
}

pub(crate) mod scalar {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(x: &f64, to: S) -> Result<S::Ok, S::Error> {
        to_json(*x).serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
        Ok(Float::deserialize(from)?.0)
    }
}

/// Named floats as a JSON object, in their order.
pub(crate) mod map {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(pairs: &[(String, f64)], to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(pairs.iter().map(|(name, x)| (name, to_json(*x))))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(String, f64)>, D::Error> {
        from.deserialize_map(Pairs)
    }

    struct Pairs;

    impl<'de> de::Visitor<'de> for Pairs {
        type Value = Vec<(String, f64)>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object of numbers")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut pairs = Vec::new();
            while let Some((name, Float(x))) = map.next_entry()? {
                pairs.push((name, x));
            }
            Ok(pairs)
        }
    }
}

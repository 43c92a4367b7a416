//! Numbers in JSON, which has no NaN or infinity: those are written `{"$float": "NaN"}`, with `Infinity`
//! and `-Infinity` likewise. The submodules are for `#[serde(with)]`.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

pub(crate) const TAG: &str = "$float";

/// `x` as a JSON value from which it can be recovered, finite or not.
pub(crate) fn number(x: f64) -> Value {
    match x {
        f64::INFINITY => json!({TAG: "Infinity"}),
        f64::NEG_INFINITY => json!({TAG: "-Infinity"}),
        _ if x.is_nan() => json!({TAG: "NaN"}),
        _ => x.into(),
    }
}

/// The inverse of [`number`].
pub(crate) fn as_f64(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.get(TAG)?.as_str()?.parse().ok())
}

struct Number(f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        as_f64(&Value::deserialize(from)?).map(Number).ok_or_else(|| de::Error::custom("not a number"))
    }
}

pub(crate) mod one {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(x: &f64, to: S) -> Result<S::Ok, S::Error> {
        number(*x).serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
        Ok(Number::deserialize(from)?.0)
    }
}

/// Named numbers as a JSON object, in order.
pub(crate) mod named {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(pairs: &[(String, f64)], to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(pairs.iter().map(|(name, x)| (name, number(*x))))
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
            while let Some((name, Number(x))) = map.next_entry()? {
                pairs.push((name, x));
            }
            Ok(pairs)
        }
    }
}

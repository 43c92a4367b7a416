//! How the base of an adapter is quantised when it is used.

use anyhow::Result;
use hub::ModelFiles;
use quant::Scheme;
use train::weights::quantization;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BaseQuantization {
    /// As the adapter records. One from PEFT records nothing.
    AsTrained,
    /// `None` leaves the weights as the files have them.
    Given(Option<Scheme>),
}

impl BaseQuantization {
    pub(crate) fn scheme(self, adapter: Option<&ModelFiles>) -> Result<Option<Scheme>> {
        match self {
            Self::AsTrained => adapter.map_or(Ok(None), quantization::recorded),
            Self::Given(scheme) => Ok(scheme),
        }
    }
}

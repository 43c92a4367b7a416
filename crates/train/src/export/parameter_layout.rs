//! Where each parameter's elements go in safetensors files: into one tensor, into none, or expert by expert.

use anyhow::Result;
use hub::{Dtype, RawTensor, WeightLayout, WeightWriter};
use model::Decoder;

pub struct ParameterLayout {
    pub files: WeightLayout,
    /// Each parameter's places. A tied one may have two.
    places: Vec<Vec<Place>>,
}

/// Consecutive tensors of one length.
#[derive(Clone, Copy)]
struct Place {
    first_tensor: usize,
    tensor_len: usize,
}

/// A parameter that is written.
pub struct Written {
    pub name: String,
    pub index: usize,
    pub dtype: Dtype,
    /// Whether each expert's matrices become tensors of their own.
    pub is_by_expert: bool,
}

impl ParameterLayout {
    /// The other arguments are those of [`WeightLayout::new`].
    pub fn new(
        decoder: &Decoder,
        stem: &str,
        written: impl IntoIterator<Item = Written>,
        copies: &[RawTensor],
        metadata: &[(&str, &str)],
    ) -> Self {
        let (mut tensors, mut places) = (Vec::new(), vec![Vec::new(); decoder.parameters.len()]);
        for Written { name, index, dtype, is_by_expert } in written {
            let (shape, first_tensor) = (&decoder.parameters[index].shape, tensors.len());
            match decoder.spec.expert_by_expert(&name, shape).filter(|_| is_by_expert) {
                Some((names, shape)) => tensors.extend(names.map(|name| (name, shape.to_vec(), dtype))),
                None => tensors.push((name.clone(), shape.clone(), dtype)),
            }
            places[index].push(Place { first_tensor, tensor_len: tensors[first_tensor].1.iter().product() });
        }
        Self { files: WeightLayout::new(stem, tensors, copies, metadata), places }
    }

    pub(crate) fn holds(&self, parameter: usize) -> bool {
        !self.places[parameter].is_empty()
    }

    /// Stores a parameter's elements from `first` on in each of its places.
    pub fn write(&self, writer: &WeightWriter, parameter: usize, first: usize, values: &[f32]) -> Result<()> {
        for &Place { first_tensor, tensor_len } in &self.places[parameter] {
            for (tensor, start, range) in hub::split_over_tensors(tensor_len, first, values.len()) {
                writer.write(first_tensor + tensor, start, &values[range])?;
            }
        }
        Ok(())
    }
}

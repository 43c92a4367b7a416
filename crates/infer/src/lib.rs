//! What is done with a trained model on one device: generating text, and merging an adapter into its base.

mod generate;
mod merge;
mod merged_weights;
mod quantization;
mod sampling;

pub use generate::{Completion, Ending, Generate};
pub use merge::{Merge, Merged};
pub use quantization::BaseQuantization;
pub use sampling::Sampler;

//! What is done with a trained model on one device: generating text, and merging an adapter into its base.

mod batches;
mod generate;
mod merge;
mod merged_weights;
mod quantization;
mod source;

pub use generate::{Batches, Completion, DeviceWeights, GenerateOptions, Generator, Progress, Throughput};
pub use merge::{Merge, Merged};
pub use model::{Ending, Sampler};
pub use quantization::BaseQuantization;
pub use source::ModelChoice;

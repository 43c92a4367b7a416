//! Hugging Face's files: finding and downloading them, reading weights and tokenizers, and writing a
//! folder that `from_pretrained` loads. Nothing here knows about training.

mod disk;

mod export;
mod panic;
mod repo;
#[cfg(test)]
mod tests;
mod tokenizer;
mod weights;

pub use disk::{free_space, leads_outside, stays_inside, write_atomically};
pub use export::{ExportSettings, ModelCard, WeightLayout, WeightWriter, trainer_output, write_model_folder};
pub use panic::catch_panic;
pub use repo::file_names::{
    ADAPTER_CONFIG, is_model_file, is_model_or_tokenizer_file, is_tokenizer_companion, is_weights_file,
};
pub use repo::model_files::{ModelFiles, Need};
pub use repo::{DatasetRepo, UploadRepo, hf_home};
pub use tokenizer::{SpecialToken, TextStream, Tokenizer};
pub use weights::crc32::partial_crc32;
pub use weights::dtype::Dtype;
pub use weights::{RawTensor, Weights, split_over_tensors};

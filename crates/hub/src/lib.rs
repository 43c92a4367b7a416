//! Hugging Face's files: finding and downloading them, reading weights and tokenizers, and writing a
//! folder that `from_pretrained` loads. Nothing here knows about training.

mod checksum;
mod disk;
mod dtype;
mod export;
mod guard;
mod model_files;
mod repo;
#[cfg(test)]
mod tests;
mod tokenizer;
mod weights;

pub use checksum::partial_crc32;
pub use disk::{free_space, leads_outside, stays_inside, write_atomically};
pub use dtype::Dtype;
pub use export::{
    ExportSettings, ModelCard, WeightLayout, WeightWriter, is_model_file, is_model_or_tokenizer_file,
    is_weights_file, trainer_output, write_model_folder,
};
pub use guard::catch_panic;
pub use model_files::{ADAPTER_CONFIG, ModelFiles, Need};
pub use repo::{DatasetRepo, UploadRepo, hf_home};
pub use tokenizer::{SpecialToken, Tokenizer, is_tokenizer_companion};
pub use weights::Weights;

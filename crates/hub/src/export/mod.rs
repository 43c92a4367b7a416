//! Writing a model: the weights by all ranks at once, the rest of the folder by one.

mod card;
mod folder;
mod layout;
mod names;

pub use card::ModelCard;
pub use folder::{ExportSettings, write_model_folder};
pub use layout::{WeightLayout, WeightWriter};
pub use names::{is_model_file, is_model_or_tokenizer_file, is_weights_file, trainer_output};

//! Writes a model. All ranks write the weights at once, and one rank writes the rest of the folder.

mod card;
mod folder;
mod trainer_output;
mod weight_files;

pub use card::ModelCard;
pub use folder::{ExportSettings, write_model_folder};
pub use trainer_output::trainer_output;
pub use weight_files::{WeightLayout, WeightWriter};

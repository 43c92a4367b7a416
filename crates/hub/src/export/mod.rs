//! Writing a model: the weights by all ranks at once, the rest of the folder by one.

mod card;
mod folder;
mod trainer_output;
mod weight_files;

pub use card::ModelCard;
pub use folder::{ExportSettings, write_model_folder};
pub use trainer_output::trainer_output;
pub use weight_files::{WeightLayout, WeightWriter};

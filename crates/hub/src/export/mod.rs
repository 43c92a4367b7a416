//! Writes a model. All ranks write the weights at once, and one rank writes the rest of the folder.

mod card;
mod configs;
mod folder;
mod settings;
mod trainer_output;
mod weight_layout;
mod weight_writer;

pub use card::ModelCard;
pub use folder::write_model_folder;
pub use settings::ExportSettings;
pub use trainer_output::trainer_output;
pub use weight_layout::WeightLayout;
pub use weight_writer::WeightWriter;

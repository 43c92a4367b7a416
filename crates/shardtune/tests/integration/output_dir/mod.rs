//! What a job may and may not do to an `--output_dir` that already holds files.

mod atomic_replacement;
mod finished_runs;
mod random_sequences;
mod reruns;
mod user_files;

//! The command line and the launcher. Nothing here knows any mathematics.
//!
//! ```text
//! words ─► command (clap) ─► values (+ files, judged by flags) ─► job ─► launcher ─► rank ─► train
//! ```

mod commands;
mod exit;
mod launch;
mod request;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::ArgMatches;
use comm::Identity;
use config::Options;
use config::flags;
use config::validate::notes;
use report::{End, Observers};
use train::{Gpus, Outcome};

use crate::commands::{doctor, generate};
use crate::exit::Failure;
use crate::launch::launcher::Launcher;
use crate::launch::rank;
use crate::request::Request;
use config::validate::upload::UploadOptions;

#[doc(hidden)]
pub use crate::request::options_of;

/// The whole program. It is in a library only so that the fuzz targets can reach its readers.
pub fn main() -> ExitCode {
    let ending = commands::parse(commands::program(), std::env::args_os());
    if ending.as_ref().is_ok_and(|matches| matches.subcommand_name() == Some(commands::RANK)) {
        return rank::main();
    }
    match ending.and_then(|matches| dispatch(&matches)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            if failure.status != exit::PEER_LOST && !failure.message.is_empty() {
                exit::tell("error", &failure.message);
            }
            failure.status.into()
        }
    }
}

fn dispatch(matches: &ArgMatches) -> Result<(), Failure> {
    match matches.subcommand() {
        Some(("launch", matches)) => launch(&Request::from_launch(matches)?),
        Some(("sft", matches)) => sft(&Request::from_sft(matches)?),
        Some(("plan", matches)) => Ok(plan(&Request::from_sft(matches)?, matches)?),
        Some((generate::NAME, matches)) => Ok(generate::run(matches)?),
        Some(("merge", matches)) => Ok(merge(matches)?),
        Some((doctor::NAME, matches)) => Ok(doctor::run(matches)?),
        Some(("sync", matches)) => Ok(sync(matches)?),
        Some(("report", matches)) => Ok(write_page(matches)?),
        Some((commands::REPORTER, matches)) => {
            Ok(report::reporter_main(&values::<OsString>(matches, "words"))?)
        }
        Some(("flags", matches)) if matches.get_flag("json") => Ok(print(format!("{:#}\n", flags::json()))?),
        Some(("flags", _)) => Ok(print(flags::markdown())?),
        Some(("completions", matches)) => Ok(completions(matches)?),
        _ => unreachable!("clap takes no other command"),
    }
}

/// Is one rank of the job if torchrun, srun or mpirun started it, and otherwise launches all of them.
fn sft(request: &Request) -> Result<(), Failure> {
    let identity = Identity::discover().map_err(Failure::usage)?;
    if identity.world_size == 1 {
        return launch(request);
    }
    request.job.placement.check_against(&identity, &request.job.options.cluster).map_err(Failure::usage)?;
    if request.job.max_restarts > 0 {
        return Err(Failure::usage(anyhow!(
            "--max_restarts is for shardtune's own launcher; have this one restart the job, and give \
             --resume_from_checkpoint true"
        )));
    }
    let train = || Ok(train(&request.job.options, &identity, &|_| {})?);
    if identity.rank > 0 {
        // All ranks stop together, and the first says so.
        let hush = |failure: Failure| match failure.status {
            status @ exit::SIGNALLED.. => Failure { status, message: String::new() },
            _ => failure,
        };
        return train().map_err(hush);
    }
    request.tell_notes();
    uploaded(request.upload.as_ref(), || observed(request, train))
}

/// Does one rank's part of the job.
fn train(options: &Options, identity: &Identity, announce: &dyn Fn(&str)) -> Result<()> {
    match train::run(options, identity, announce)? {
        Outcome::WasComplete(message) if identity.rank == 0 => print(message + "\n"),
        _ => Ok(()),
    }
}

fn launch(request: &Request) -> Result<(), Failure> {
    request.tell_notes();
    let job = &request.job;
    let machine = job.placement.machine(&job.options.cluster).map_err(Failure::usage)?;
    let gpus = Gpus::of(&job.options)?;
    if let Some(note) = notes::without_gpus(&request.values, &job.options).filter(|_| gpus.cards().is_empty())
    {
        exit::tell("note", note);
    }
    let ranks = gpus.ranks(job.placement.local_ranks())?;
    let launcher = Launcher::new(&request.values, machine, ranks)?;
    // Other machines see the same folder, and would report and upload everything again.
    let is_first = machine.0 == 0;
    uploaded(request.upload.as_ref().filter(|_| is_first), || with_restarts(request, launcher, is_first))
}

/// Runs the ranks, and up to `--max_restarts` times again.
fn with_restarts(request: &Request, mut launcher: Launcher, reports: bool) -> Result<(), Failure> {
    let (job, mut restarts) = (&request.job, 0);
    loop {
        match if reports { observed(request, || launcher.run()) } else { launcher.run() } {
            Err(failure) if restarts < job.max_restarts && launcher.may_restart_after(&failure) => {
                restarts += 1;
                let restart = format!("restart {restarts} of {}", job.max_restarts);
                exit::tell("warning", &format!("{}; starting again ({restart})", failure.message));
            }
            ending => return ending,
        }
    }
}

/// Does `work`, and then the upload, if there is one.
fn uploaded(
    upload: Option<&UploadOptions>,
    work: impl FnOnce() -> Result<(), Failure>,
) -> Result<(), Failure> {
    let Some(upload) = upload else { return work() };
    launch::upload::check_access(upload)?;
    work()?;
    Ok(print(launch::upload::upload_export(upload)?)?)
}

/// Does `work` while the terminal and the sinks follow the journal, and then tells them how it ended.
fn observed(request: &Request, work: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    let options = &request.job.options;
    let reporter = commands::again(commands::REPORTER)?;
    let observers =
        Observers::start(&options.output_dir, &options.sinks, reporter, options.logging.progress_bar);
    let ending = work();
    observers.finish(match &ending {
        Ok(()) => End { exit_code: 0, reason: None },
        Err(failure) => End { exit_code: failure.status.into(), reason: Some(failure.message.clone()) },
    });
    ending
}

fn merge(matches: &ArgMatches) -> Result<()> {
    let merge = infer::Merge {
        adapter: values::<String>(matches, "ADAPTER").remove(0),
        base: matches.get_one("model_name_or_path").cloned(),
        allow_different_base: matches.get_flag("allow_different_base"),
        dtype: serde_json::from_value(values::<String>(matches, "dtype").remove(0).into())?,
        output_dir: values(matches, "output_dir").remove(0),
    };
    let infer::Merged { base, notes, warnings } = merge.run()?;
    notes.iter().for_each(|note| exit::tell("note", note));
    warnings.iter().for_each(|warning| exit::tell("warning", warning));
    print(format!("Merged {} with {base} into {}\n", merge.adapter, merge.output_dir.display()))
}

fn sync(matches: &ArgMatches) -> Result<()> {
    let [entity, project, id] = ["entity", "project", "id"].map(|name| matches.get_one(name).cloned());
    report::sync(&values::<PathBuf>(matches, "OUTPUT_DIR")[0], &report::WandbRunPath { entity, project, id })
}

fn write_page(matches: &ArgMatches) -> Result<()> {
    let folders: Vec<PathBuf> = values(matches, "OUTPUT_DIR");
    let page = report::write_page(&folders, matches.get_one("output").map(PathBuf::as_path))?;
    print(format!("{}\n", page.display()))
}

fn plan(request: &Request, matches: &ArgMatches) -> Result<()> {
    request.tell_notes();
    let (job, asked_rows) = (&request.job, matches.get_one::<usize>("show_rows").copied());
    let rows = asked_rows.unwrap_or(3);
    let ranks = (job.placement.local_ranks(), job.placement.machines);
    let preview = train::preview(&job.options, ranks, matches.get_one("rank_memory").copied(), rows)?;
    if matches.get_flag("json") {
        return print(serde_json::to_string(&preview)? + "\n");
    }
    let colour = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    print(preview.render(data::PreviewStyle { colour, whole_rows: asked_rows.is_some() }))
}

fn completions(matches: &ArgMatches) -> Result<()> {
    let shell = *matches.get_one::<clap_complete::Shell>("shell").context("no shell is named")?;
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut commands::program(), "shardtune", &mut script);
    print(script)
}

fn values<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> Vec<T> {
    matches.get_many(name).into_iter().flatten().cloned().collect()
}

/// A closed pipe is not an error.
fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the output")
        }
        _ => Ok(()),
    }
}

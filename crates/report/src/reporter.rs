//! The reporter process: a thread for each sink, each reading the journal at its own pace.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};

use crate::link::{Link, Status};
use crate::reader::Run;
use crate::tensorboard;
use crate::wandb::{self, Job, Settings, WandbRunPath};

/// Runs the reporter, given the arguments that [`Observers`](crate::Observers) added to its command.
pub fn reporter_main(args: &[OsString]) -> Result<()> {
    let [run, parent, dir] = args else {
        bail!("the reporter is started by a training job: see `shardtune sync`")
    };
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid().is_none_or(|pid| *parent != *pid.as_raw_nonzero().to_string()) {
        bail!("the job that started this reporter is gone");
    }
    std::panic::set_hook(Box::new(|panic| {
        tell(Status::Warn(format!("the reporter {panic}")));
        std::process::exit(1);
    }));
    thread::spawn(|| {
        loop {
            tell(Status::Alive);
            thread::sleep(Duration::from_secs(2));
        }
    });
    let run = Run::find(Path::new(dir), run.to_str().context("bad run id")?)?;
    let link = Arc::new(Link::new(tell));
    let sinks = &run.last().start.sinks;

    let (first_sample, sampled) = mpsc::channel::<()>();
    if let Some(first_sample) = sinks.wandb.is_some().then_some(first_sample) {
        let (run, link) = (run.clone(), link.clone());
        thread::spawn(move || wandb::sample_system(&run, &link, first_sample));
    }
    thread::spawn({
        let link = link.clone();
        move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            // Even the shortest run gets one sample, unless a GPU's driver hangs.
            let _ = sampled.recv_timeout(Duration::from_secs(1));
            link.set_over();
        }
    });

    let outcome = thread::scope(|scope| {
        if sinks.tensorboard {
            scope.spawn(|| {
                if let Err(error) = tensorboard::write(&run, &link) {
                    link.tell(Status::Warn(format!("TensorBoard's file is incomplete: {error:#}")));
                }
            });
        }
        if let Some(trackio) = &sinks.trackio {
            scope.spawn(|| {
                if let Err(error) = trackio.write(&run, &link) {
                    link.tell(Status::Warn(format!("Trackio's copy of the run is incomplete: {error:#}")));
                }
            });
        }
        let outcome = sinks.wandb.as_ref().map_or(Ok(()), |_| report_to_wandb(&run, &link));
        if let Some(error) = outcome.as_ref().err().filter(|_| !link.is_over()) {
            link.tell(Status::Warn(format!(
                "W&B: {error:#}\nTraining goes on; `shardtune sync` can send the run later."
            )));
            link.nap(Duration::MAX);
        }
        outcome
    });
    tell(Status::Done(outcome.err().map(|error| format!("{error:#}"))));
    Ok(())
}

fn report_to_wandb(run: &Run, link: &Link) -> Result<()> {
    let settings = Settings::load()?;
    let job = Job::new(run, &settings, &WandbRunPath::default(), link)?;
    job.remember_for_auto_resume()?;
    let exit_code =
        if job.target.offline { wandb::write_offline(&job)? } else { wandb::deliver(&job, true)? };
    if exit_code == 0 {
        job.forget_auto_resume();
    }
    Ok(())
}

fn tell(status: Status) {
    let line = serde_json::to_string(&status).expect("a status is plain data");
    if writeln!(io::stdout(), "{line}").is_err() {
        std::process::exit(1);
    }
}

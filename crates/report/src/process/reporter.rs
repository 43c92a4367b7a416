//! The reporter process: a thread for each sink, each reading the journal at its own pace.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};

use crate::journal::Run;
use crate::sinks::context::{SinkContext, Status};
use crate::sinks::tensorboard;
use crate::sinks::wandb::{self, Delivery, WandbRunPath, WandbSettings};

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
        tell(Status::Warning(format!("the reporter {panic}")));
        std::process::exit(1);
    }));
    thread::spawn(|| {
        loop {
            tell(Status::Heartbeat);
            thread::sleep(Duration::from_secs(2));
        }
    });
    let run = Run::find(Path::new(dir), run.to_str().context("bad run id")?)?;
    let ctx = Arc::new(SinkContext::new(tell));
    let sinks = &run.last().start.sinks;

    let (first_sample, sampled) = mpsc::channel::<()>();
    if let Some(first_sample) = sinks.wandb.is_some().then_some(first_sample) {
        let (run, ctx) = (run.clone(), ctx.clone());
        thread::spawn(move || wandb::sample_system(&run, &ctx, first_sample));
    }
    thread::spawn({
        let ctx = ctx.clone();
        move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            // Even the shortest run gets one sample, unless a GPU's driver hangs.
            let _ = sampled.recv_timeout(Duration::from_secs(1));
            ctx.set_ended();
        }
    });

    let outcome = thread::scope(|scope| {
        if sinks.tensorboard {
            scope.spawn(|| {
                if let Err(error) = tensorboard::write(&run, &ctx) {
                    ctx.send(Status::Warning(format!("TensorBoard's file is incomplete: {error:#}")));
                }
            });
        }
        if let Some(trackio) = &sinks.trackio {
            scope.spawn(|| {
                if let Err(error) = trackio.write(&run, &ctx) {
                    ctx.send(Status::Warning(format!("Trackio's copy of the run is incomplete: {error:#}")));
                }
            });
        }
        let outcome = sinks.wandb.as_ref().map_or(Ok(()), |_| report_to_wandb(&run, &ctx));
        if let Some(error) = outcome.as_ref().err().filter(|_| !ctx.has_ended()) {
            ctx.send(Status::Warning(format!(
                "W&B: {error:#}\nTraining goes on; `shardtune sync` can send the run later."
            )));
            ctx.wait_for_end(Duration::MAX);
        }
        outcome
    });
    tell(Status::Done(outcome.err().map(|error| format!("{error:#}"))));
    Ok(())
}

fn report_to_wandb(run: &Run, ctx: &SinkContext) -> Result<()> {
    let settings = WandbSettings::load()?;
    let delivery = Delivery::new(run, &settings, &WandbRunPath::default(), ctx)?;
    delivery.remember_for_auto_resume()?;
    let exit_code = if delivery.args.offline {
        wandb::write_offline(&delivery)?
    } else {
        wandb::deliver(&delivery, true)?
    };
    if exit_code == 0 {
        delivery.forget_auto_resume();
    }
    Ok(())
}

fn tell(status: Status) {
    let line = serde_json::to_string(&status).expect("a status is plain data");
    if writeln!(io::stdout(), "{line}").is_err() {
        std::process::exit(1);
    }
}

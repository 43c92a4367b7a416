//! The reporter process. It has a thread for each sink, and each reads the journal at its own pace.
//!
//! The reporter writes one [`Status`] on each line of its stdout. The end of its stdin means that training has ended.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};

use crate::journal::Run;
use crate::sinks::context::{SinkContext, Status};
use crate::sinks::sink::{Outcome, Sink};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// Runs the reporter, given the arguments that [`Observers`](crate::Observers) added to its command.
pub fn reporter_main(args: &[OsString]) -> Result<()> {
    let [run_id, parent_pid, output_dir] = args else {
        bail!("the reporter is started by a training job: see `shardtune sync`")
    };
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid().is_none_or(|pid| *parent_pid != *pid.as_raw_nonzero().to_string()) {
        bail!("the job that started this reporter is gone");
    }
    std::panic::set_hook(Box::new(|panic| {
        write_status(Status::Warning(format!("the reporter {panic}")));
        std::process::exit(1);
    }));
    thread::spawn(|| {
        loop {
            write_status(Status::Heartbeat);
            thread::sleep(HEARTBEAT_INTERVAL);
        }
    });
    let run = &Run::find(Path::new(output_dir), run_id.to_str().context("bad run id")?)?;
    let ctx = &SinkContext::new(write_status);
    thread::spawn({
        let ctx = ctx.clone();
        move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            ctx.set_ended();
        }
    });

    let undelivered = thread::scope(|scope| {
        let sinks = run.last_attempt().start.sinks.enabled_sinks();
        let threads: Vec<_> = sinks.map(|sink| scope.spawn(move || run_sink(sink, run, ctx))).collect();
        threads.into_iter().find_map(|thread| thread.join().expect("a panic ends the process"))
    });
    write_status(Status::Done(undelivered));
    Ok(())
}

/// Returns the reason, if the sink leaves something undelivered.
fn run_sink(sink: &dyn Sink, run: &Run, ctx: &SinkContext) -> Option<String> {
    match sink.follow(run, ctx) {
        Ok(Outcome::Delivered) => None,
        Ok(Outcome::Undelivered(reason)) => Some(reason),
        Err(error) => {
            ctx.send(Status::Warning(format!("{error:#}")));
            None
        }
    }
}

fn write_status(status: Status) {
    let line = serde_json::to_string(&status).expect("a status is plain data");
    if writeln!(io::stdout(), "{line}").is_err() {
        std::process::exit(1);
    }
}

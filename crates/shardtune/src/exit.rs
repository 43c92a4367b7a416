//! How a command ends: its exit status and, unless it succeeded, the one message that says why.

pub(crate) const FAILED: u8 = 1;
pub(crate) const USAGE: u8 = 2;
pub(crate) const RANK_DIED: u8 = 3;
/// This rank stopped only because another one had.
pub(crate) const PEER_LOST: u8 = 4;
/// The number of the signal that stopped the job is added to this.
pub(crate) const SIGNALLED: u8 = 128;

pub(crate) const HELP: &str = "\
Exit status:
  0      Done
  1      The job failed; the message says why
  2      The flags or a configuration file are at fault; nothing was started
  3      A rank was killed or crashed, or another machine was lost
  4      Under torchrun, srun or mpirun: this rank stopped because another had
  128+N  Stopped by signal N; once training has begun, after saving a checkpoint";

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: u8,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn usage(error: anyhow::Error) -> Self {
        Self { status: USAGE, message: format!("{error:#}") }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let lost_peer = error.chain().any(|cause| cause.is::<comm::PeerLost>());
        let status = match error.downcast_ref::<train::Stopped>() {
            Some(stopped) => SIGNALLED + stopped.signal as u8,
            None if lost_peer => PEER_LOST,
            None if error.downcast_ref::<comm::RemoteFailure>().is_some_and(|fault| fault.is_rank_lost) => {
                RANK_DIED
            }
            None => FAILED,
        };
        Self { status, message: format!("{error:#}") }
    }
}

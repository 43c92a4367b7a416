//! Replaces `mpi/` in a build without the `mpi` feature, and refuses to start.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use kernels::Backend;

use crate::bootstrap::tcp::ControlConnection;
use crate::{Collectives, Identity, MasterAddress, RankGroups};

fn refusal() -> Error {
    anyhow!(
        "CPUs on several machines need MPI, and this build has none. Install one (on Debian: apt install \
         libmpich-dev libclang-dev), and build with `--features mpi`"
    )
}

pub(crate) fn check(_: &Identity, _: &MasterAddress) -> Result<()> {
    Err(refusal())
}

pub(crate) enum Mpi {}

impl Mpi {
    pub(crate) fn start(
        _: &Identity,
        _machines: &[usize],
        _: Arc<ControlConnection>,
        _: Duration,
    ) -> Result<Rc<Self>> {
        Err(refusal())
    }

    pub(crate) fn group(&self, _: Rc<dyn Backend>, _: &RankGroups) -> Result<Rc<dyn Collectives>> {
        match *self {}
    }

    pub(crate) fn finish(&self) -> Result<()> {
        match *self {}
    }
}

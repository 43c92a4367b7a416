//! Loads each rank's shards of the starting weights.

use anyhow::{Context, Result, ensure};
use comm::Collectives;
use fsdp::{ShardedParams, State};
use hub::ModelFiles;

use crate::distributed::consensus::agree;
use crate::weights::identity::{BaseIdentity, WeightsHash};
use crate::weights::initial::InitialWeights;

impl InitialWeights<'_> {
    /// All ranks call this. It returns the identity of the base, which lies in `files`.
    pub(crate) fn load_sharded(
        &self,
        files: &ModelFiles,
        params: &ShardedParams,
        shards: &dyn Collectives,
        world: &dyn Collectives,
    ) -> Result<BaseIdentity> {
        let mut hash = WeightsHash::default();
        let read = |parameter, first, values: &mut [f32]| self.read(parameter, first, values, &mut hash);
        let loaded = params.load(State::Weights, |_| true, read).and_then(|()| {
            params.load_quantized(|parameter, elements, stored| {
                self.read_quantized(parameter, elements, stored, &mut hash)
            })
        });
        self.finish_loading();
        agree(world, loaded.context("while loading the weights"))?;
        let hash = hash.sum(shards)?;
        let is_shared = hash.is_shared(world)?;
        let check = || {
            ensure!(
                is_shared,
                "the ranks have read different weights from {}; give all machines the same files",
                files.name()
            );
            Ok(BaseIdentity::new(files.config(), hash))
        };
        agree(world, check())
    }
}

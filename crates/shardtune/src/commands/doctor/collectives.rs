//! Checks each collective's result, and times it.

use std::fs::File;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use comm::{Collectives, Identity, LocalRendezvous, SharedMemory};
use cuda::{Gpu, GpuInfo, NcclGroup, NcclSettings};
use kernels::{Backend, Cpu, Dtype, Gradient, Isa, Tensor};

use super::checklist::Checklist;

const TIMEOUT: Duration = Duration::from_secs(120);
/// The number of elements in an unsharded buffer: 64 MiB, which is about one block of a small model.
const UNSHARDED_LEN: usize = 1 << 24;
/// Each collective is repeated for about this long.
const MEASURED_SECONDS: f64 = 0.2;

/// All ranks call this, and rank 0 prints.
pub(super) fn check(
    identity: &Identity,
    gpu_info: Option<&GpuInfo>,
    checklist: &mut Checklist,
) -> Result<()> {
    let (rendezvous, rank_and_size) =
        (Rc::new(LocalRendezvous::open(identity, TIMEOUT)?), (identity.rank, identity.world_size));
    let Some(gpu_info) = gpu_info else {
        let file = if identity.rank == 0 {
            let file = SharedMemory::create_file(identity.world_size)?;
            rendezvous.broadcast(&[], &[file.as_fd()]).map(|()| file)?
        } else {
            File::from(rendezvous.receive()?.1.pop().context("no shared memory was handed over")?)
        };
        let cpu = Rc::new(Cpu::new(Isa::choose()?, 1)?);
        return measure(
            &*cpu,
            &SharedMemory::join(cpu.clone(), file, rank_and_size, rendezvous, TIMEOUT)?,
            checklist,
        );
    };
    let gpu = Rc::new(Gpu::open(
        gpu_info,
        cuda::GpuSettings { kernel_cache: train::kernel_cache(), ..Default::default() },
    )?);
    let id = if identity.rank == 0 {
        NcclGroup::unique_id(&gpu).and_then(|id| rendezvous.broadcast(&id, &[]).map(|()| id))?
    } else {
        rendezvous.receive()?.0
    };
    let on_abort = |message: &str| crate::console::error(message);
    let settings =
        NcclSettings { reduce_dtype: Dtype::F32, global_rank: identity.rank, timeout: TIMEOUT, on_abort };
    let group = NcclGroup::join(gpu.clone(), &id, rank_and_size, settings)?;
    measure(&*gpu, &group, checklist)?;
    group.destroy()
}

fn measure(device: &dyn Backend, group: &dyn Collectives, checklist: &mut Checklist) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let shard_len = UNSHARDED_LEN / size;
    // The values are small integers, so their sums are exact in any order.
    let value = |rank: usize, i: usize| (i % 251 + rank) as f32;
    let total = |i: usize| (size * (i % 251) + size * (size - 1) / 2) as f32;
    let fill = |tensor: &Tensor| {
        device.write(&(0..tensor.len()).map(|i| value(rank, i)).collect::<Vec<_>>(), tensor)
    };
    // `passes` is how often each element crosses a link, except for the rank's own shard.
    let mut run = |name: &str,
                   passes: usize,
                   collective: &dyn Fn() -> Result<Tensor>,
                   expected: &dyn Fn(usize) -> f32| {
        let began = Instant::now();
        let result = device.read(&collective()?)?;
        let wrong = result.iter().enumerate().filter(|&(i, &got)| got != expected(i)).count();
        let [wrong, seconds] = group.all_reduce_f64(&[wrong as f64, began.elapsed().as_secs_f64()])?[..]
        else {
            unreachable!()
        };
        let (repeats, began) = ((MEASURED_SECONDS * size as f64 / seconds) as usize + 2, Instant::now());
        (0..repeats).try_for_each(|_| collective().map(drop))?;
        group.barrier()?;
        let bandwidth =
            (repeats * passes * 4 * shard_len * (size - 1)) as f64 / began.elapsed().as_secs_f64();
        let outcome = || {
            ensure!(wrong == 0.0, "{wrong} elements are wrong");
            Ok(format!("{:.2} GB/s for each rank", bandwidth / 1e9))
        };
        if rank == 0 {
            checklist.record(&format!("{name} on {size} ranks"), outcome());
        }
        anyhow::Ok(())
    };

    let (shard, whole) =
        (group.allocate_shard(shard_len, Dtype::F32)?, device.allocate(1, size * shard_len, Dtype::F32)?);
    let copy = device.allocate_like(&whole, Dtype::F32)?;
    fill(&shard).and_then(|()| fill(&whole))?;
    // Each includes one local copy: a gather in shared memory moves nothing until it is read.
    let gather = || device.copy(&group.all_gather(&shard)?.wait()?, &copy).map(|()| copy.clone());
    run("all-gather", 1, &gather, &|i| value(i / shard_len, i % shard_len))?;
    let scatter = || {
        let (unreduced, sum) = (group.allocate_unsharded_grad(whole.len())?, copy.col_range(0..shard_len));
        device.copy(&whole, &unreduced)?;
        group
            .reduce_scatter(unreduced, Gradient { tensor: sum.clone(), accumulate: false })?
            .wait()
            .map(|()| sum)
    };
    run("reduce-scatter", 1, &scatter, &|i| total(rank * shard_len + i))?;
    let reduce =
        || device.copy(&whole, &copy).and_then(|()| group.all_reduce(&copy)?.wait()).map(|()| copy.clone());
    run("all-reduce", 2, &reduce, &total)?;
    group.barrier()
}

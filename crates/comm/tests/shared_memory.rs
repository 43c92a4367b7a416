//! The shared-memory collectives, with a thread standing in for each rank.

use std::rc::Rc;
use std::time::Duration;

use kernels::{Backend, Cpu, Dtype, Gradient, Isa};
use shardtune_comm::{Collectives, Identity, LocalRendezvous, PeerLost, SharedMemory};

const TIMEOUT: Duration = Duration::from_secs(60);

fn on_ranks(job: &str, size: usize, timeout: Duration, body: impl Fn(&dyn Backend, &dyn Collectives) + Sync) {
    let (file, job) = (SharedMemory::create_file(size).unwrap(), format!("{job} {}", std::process::id()));
    std::thread::scope(|scope| {
        for rank in 0..size {
            let file = file.try_clone().unwrap();
            let identity = Identity::on_one_machine(rank, size, &job);
            let body = &body;
            scope.spawn(move || {
                let device = Rc::new(Cpu::new(Isa::available()[0], 1).unwrap());
                let rendezvous = Rc::new(LocalRendezvous::open(&identity, TIMEOUT).unwrap());
                body(
                    &*device,
                    &SharedMemory::join(device.clone(), file, (rank, size), rendezvous, timeout).unwrap(),
                );
            });
        }
    });
}

fn ramp(len: usize, scale: usize) -> Vec<f32> {
    (0..len).map(|i| (i % 1000 * scale) as f32).collect()
}

#[test]
fn gathers_and_reductions_give_every_rank_its_part() {
    on_ranks("parts", 3, TIMEOUT, |device, group| {
        let rank = group.rank();
        let shard = group.allocate_shard(2, Dtype::Bf16).unwrap();
        device.write(&[rank as f32, 7.0], &shard).unwrap();
        let whole = group.all_gather(&shard).unwrap().wait().unwrap();
        assert_eq!(device.read(&whole).unwrap(), [0.0, 7.0, 1.0, 7.0, 2.0, 7.0]);

        // Enough rounds that buffers are reused and the history of operations wraps.
        let sum = device.allocate(1, 100, Dtype::F32).unwrap();
        for round in 0..50 {
            let unreduced = group.allocate_unsharded_grad(300).unwrap();
            device.write(&ramp(300, rank + 1), &unreduced).unwrap();
            let shard = Gradient { tensor: sum.clone(), accumulate: round > 0 };
            group.reduce_scatter(unreduced, shard).unwrap().wait().unwrap();
        }
        assert_eq!(device.read(&sum).unwrap(), ramp(300, 50 * 6)[100 * rank..][..100]);

        for len in [1, 1_000_001] {
            let tensor = device.allocate(1, len, Dtype::F32).unwrap();
            device.write(&ramp(len, rank + 1), &tensor).unwrap();
            group.all_reduce(&tensor).unwrap().wait().unwrap();
            assert!(device.read(&tensor).unwrap() == ramp(len, 6));
        }
        assert_eq!(group.all_reduce_f64(&[rank as f64; 5000]).unwrap(), [3.0; 5000]);
    });
}

#[test]
fn bytes_of_any_lengths_are_gathered() {
    // The longest takes several mailboxes and ends inside a word. Its 0xff bytes would be NaN as floats.
    let sent = [
        Vec::new(),
        b"rank one".to_vec(),
        (0..40_003).map(|i| if i < 64 { 0xff } else { i as u8 }).collect(),
    ];
    on_ranks("bytes", 3, TIMEOUT, |_, group| {
        assert!(group.all_gather_bytes(&sent[group.rank()]).unwrap() == sent);
        assert_eq!(group.all_gather_bytes(&[]).unwrap(), [[0u8; 0]; 3]);
    });
}

#[test]
fn a_group_of_one_keeps_its_gradient() {
    on_ranks("one", 1, TIMEOUT, |device, group| {
        let unreduced = group.allocate_unsharded_grad(9).unwrap();
        let sum = device.allocate(1, 9, Dtype::F32).unwrap();
        device.write(&ramp(9, 2), &unreduced).unwrap();
        let shard = Gradient { tensor: sum.clone(), accumulate: false };
        group.reduce_scatter(unreduced, shard).unwrap().wait().unwrap();
        assert_eq!(device.read(&sum).unwrap(), ramp(9, 2));
    });
}

#[test]
fn ranks_in_different_collectives_say_so() {
    on_ranks("mismatch", 2, TIMEOUT, |_, group| {
        let shard = group.allocate_shard(8, Dtype::F32).unwrap();
        let outcome = if group.rank() == 0 {
            group.barrier()
        } else {
            group.all_gather(&shard).unwrap().wait().map(drop)
        };
        let message = outcome.unwrap_err().to_string();
        assert!(
            message.contains("an all-gather of 8 values") && message.contains("an exchange"),
            "{message}"
        );
    });
}

#[test]
fn a_rank_that_ends_fails_those_that_wait_for_it() {
    on_ranks("death", 3, TIMEOUT, |_, group| {
        if group.rank() != 2 {
            assert_eq!(group.barrier().unwrap_err().downcast_ref(), Some(&PeerLost { local_rank: 2 }));
        }
    });
}

#[test]
fn a_stalled_rank_is_named_after_the_timeout() {
    let given_up = std::sync::Barrier::new(2);
    on_ranks("stall", 2, Duration::from_millis(1), |_, group| {
        let outcome = (group.rank() == 0).then(|| group.barrier());
        given_up.wait();
        assert!(
            outcome
                .is_none_or(|outcome| outcome.unwrap_err().to_string().starts_with("rank 1 did not reach"))
        );
    });
}

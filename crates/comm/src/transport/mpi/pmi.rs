//! Lets MPICH start under any launcher, by answering what it would ask of `mpirun`.
//!
//! MPICH and its descendants ask in lines of `name=value` words, the PMI-1 protocol, on the socket that `PMI_FD`
//! names. Each rank puts its addresses under some keys, waits at a barrier, and gets the others'. Here a thread of
//! the rank itself answers, and the barrier is a round of the rendezvous that carries the keys.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};

type Pairs = Vec<(String, String)>;

const MAX_VALUE_LEN: usize = 1024;

pub(super) struct Server<Barrier> {
    world_size: usize,
    known: HashMap<String, String>,
    /// The pairs that were put since the last barrier.
    unshared: Pairs,
    /// This gathers every rank's pairs.
    barrier: Barrier,
}

impl<Barrier: FnMut(&Pairs) -> Result<Vec<Pairs>>> Server<Barrier> {
    /// `machines` is by rank.
    pub(super) fn new(machines: &[usize], barrier: Barrier) -> Self {
        // Without it, MPICH compares host names.
        let mapping = Some(mapping(machines)).filter(|mapping| mapping.len() < MAX_VALUE_LEN - 64);
        let known = mapping.map(|mapping| ("PMI_process_mapping".to_owned(), mapping)).into_iter().collect();
        Self { world_size: machines.len(), known, unshared: Vec::new(), barrier }
    }

    pub(super) fn serve(mut self, mut socket: &UnixStream) -> Result<()> {
        for request in BufReader::new(socket).lines() {
            socket.write_all(format!("cmd={}\n", self.answer(&request?)?).as_bytes())?;
        }
        Ok(())
    }

    fn answer(&mut self, request: &str) -> Result<String> {
        let word = |name: &str| {
            let value = request.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
            value.with_context(|| format!("MPI's request {request:?} has no {name}"))
        };
        Ok(match word("cmd")? {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => format!("maxes kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_LEN} rc=0"),
            "get_appnum" => "appnum appnum=0 rc=0".into(),
            "get_my_kvsname" => "my_kvsname kvsname=shardtune rc=0".into(),
            "get_universe_size" => format!("universe_size size={} rc=0", self.world_size),
            "put" => {
                self.unshared.push((word("key")?.into(), word("value")?.into()));
                "put_result rc=0 msg=success".into()
            }
            "barrier_in" => {
                self.known.extend((self.barrier)(&std::mem::take(&mut self.unshared))?.into_iter().flatten());
                "barrier_out rc=0".into()
            }
            "get" => match self.known.get(word("key")?) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "finalize" => "finalize_ack rc=0".into(),
            "abort" => bail!("MPI gave up; its own output says why"),
            other => bail!("this MPI asks its launcher for {other:?}, which only mpirun provides"),
        })
    }
}

/// Encodes each rank's machine, as blocks of (first machine, machines, ranks on each).
fn mapping(machines: &[usize]) -> String {
    let mut blocks: Vec<[usize; 3]> = Vec::new();
    for run in machines.chunk_by(|a, b| a == b) {
        match blocks.last_mut() {
            Some([first, count, ranks]) if *first + *count == run[0] && *ranks == run.len() => *count += 1,
            _ => blocks.push([run[0], 1, run.len()]),
        }
    }
    let blocks: String =
        blocks.iter().map(|[first, count, ranks]| format!(",({first},{count},{ranks})")).collect();
    format!("(vector{blocks})")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn machines_are_told_in_blocks() {
        assert_eq!(mapping(&[0, 0, 1, 1, 2]), "(vector,(0,2,2),(2,1,1))");
        assert_eq!(mapping(&[0, 1, 0, 1]), "(vector,(0,2,1),(0,2,1))");
    }

    #[test]
    fn keys_are_known_after_the_barrier() {
        let mut server = Server::new(&[0, 1], |own| Ok(vec![own.clone(), vec![("b".into(), "2".into())]]));
        let mut ask = |request| server.answer(request).unwrap();
        ask("cmd=put kvsname=shardtune key=a value=x=1");
        assert!(ask("cmd=get kvsname=shardtune key=b").contains("rc=-1"));
        ask("cmd=barrier_in");
        assert!(ask("cmd=get kvsname=shardtune key=a").ends_with(" value=x=1"));
        assert!(ask("cmd=get kvsname=shardtune key=b").ends_with(" value=2"));
        assert!(server.answer("cmd=spawn").is_err() && server.answer("cmd=put key=a").is_err());
    }
}

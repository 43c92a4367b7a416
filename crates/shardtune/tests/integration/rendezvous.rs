//! Who can join a job on several machines. Each machine is a launcher here, and the rendezvous is on loopback.
//!
//! CPUs would need the `mpi` feature, so the machines have mock GPUs, which can be listed but not opened. The job's
//! data is absent: a machine that complains of that has been through the rendezvous.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use crate::common::{RunningCommand, Sandbox, TestCommand, wait_for};

const FAILED: i32 = 1;

const MOCK_GPUS: &str = "
int cuInit(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(void) { return 0; }
int cuDeviceGetAttribute(int *value) { *value = 9; return 0; }
int cuDeviceTotalMem_v2(long *bytes) { *bytes = 1L << 36; return 0; }
int nvrtcVersion(int *major) { *major = 13; return 0; }
int ncclGetVersion(int *version) { *version = 22800; return 0; }
long cudnnGetVersion(void) { return 99900; }
long cudnnGetCudartVersion(void) { return 13000; }
";

struct Cluster {
    sandbox: Sandbox,
    port: u16,
}

impl Cluster {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        build_mock_gpus(&sandbox);
        Self { sandbox, port: free_port() }
    }

    /// Returns the command of one of two machines. `flags` override its defaults.
    fn machine(&self, number: usize, flags: &str) -> TestCommand {
        let job =
            "--device cuda --dataset_name ./absent.jsonl --num_machines 2 --num_processes 2 --ddp_timeout 30";
        let place =
            format!("--main_process_ip localhost --main_process_port {} --machine_rank {number}", self.port);
        let command = self.sandbox.sft("opt", job).words(&place).words(flags);
        command.env("LD_LIBRARY_PATH", self.sandbox.path("lib")).env("CUDA_VISIBLE_DEVICES", "0,1")
    }

    /// Starts machine 0, and waits until it listens.
    fn first_machine(&self) -> RunningCommand {
        let mut first = self.machine(0, "").spawn();
        first.wait_for("it listens", || self.connect("127.0.0.1"));
        first
    }

    fn connect(&self, ip: &str) -> Option<TcpStream> {
        TcpStream::connect((ip, self.port)).ok()
    }

    fn secrets(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.sandbox.path("out")).into_iter().flatten().flatten();
        let is_secret = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(".rendezvous");
        entries.filter(is_secret).map(|entry| entry.path()).collect()
    }

    /// Returns a completely written secret that is not among `known`.
    fn new_secret(&self, known: &[PathBuf]) -> Option<PathBuf> {
        let is_whole = |path: &PathBuf| fs::metadata(path).is_ok_and(|metadata| metadata.len() == 32);
        self.secrets().into_iter().filter(is_whole).find(|path| !known.contains(path))
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// One library stands for all of NVIDIA's. Every function that [`MOCK_GPUS`] leaves out fails.
fn build_mock_gpus(sandbox: &Sandbox) {
    let tables = include_str!("../../../cuda/src/api/tables.rs");
    let names = tables.lines().filter_map(|line| Some(line.trim().split_once('(')?.0));
    let is_function = |name: &&str| ["cu", "nccl", "nvrtc"].iter().any(|prefix| name.starts_with(prefix));
    let left_out = names.filter(is_function).filter(|name| !MOCK_GPUS.contains(&format!(" {name}(")));
    let failing: String = left_out.map(|name| format!("long {name}(void) {{ return 1; }}\n")).collect();
    sandbox.write("lib/mock.c", failing + MOCK_GPUS);
    let mut compiler = Command::new("cc");
    compiler.current_dir(sandbox.path("lib")).args(["-shared", "-fPIC", "mock.c", "-o", "libcuda.so.1"]);
    assert!(compiler.status().unwrap().success());
    for name in ["libcudnn.so.9", "libnvrtc.so.13", "libcublasLt.so.13", "libnccl.so.2"] {
        symlink("libcuda.so.1", sandbox.path("lib").join(name)).unwrap();
    }
}

fn frame(json: &str) -> Vec<u8> {
    [b"shardtun", &(json.len() as u32).to_le_bytes()[..], json.as_bytes()].concat()
}

/// Copies one direction of a connection, and returns the bytes.
fn forward(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut passed, mut piece) = (Vec::new(), [0; 4096]);
    while let Ok(count @ 1..) = from.read(&mut piece) {
        passed.extend(&piece[..count]);
        _ = to.write_all(&piece[..count]);
    }
    _ = to.shutdown(Shutdown::Write);
    passed
}

#[track_caller]
fn assert_rendezvous_completed(machines: [RunningCommand; 2]) {
    for machine in machines {
        machine.finish().failed(FAILED, "absent.jsonl");
    }
}

#[test]
fn only_the_named_address_is_bound() {
    let cluster = Cluster::new();
    let first = cluster.first_machine();
    assert!(cluster.connect("127.0.0.2").is_none());
    assert_rendezvous_completed([first, cluster.machine(1, "").spawn()]);
}

#[test]
fn an_address_of_another_machine_is_refused_with_a_remedy() {
    // It is reserved for documentation, and rank 0 only tries to bind it.
    let run = Cluster::new().machine(0, "--main_process_ip 203.0.113.1 --ddp_timeout 5").run();
    run.failed(FAILED, "not an address of this machine").failed(FAILED, "SHARDTUNE_LISTEN_IP=0.0.0.0");
}

#[test]
fn a_name_that_means_loopback_is_refused_with_a_remedy() {
    // The resolver reads this name as 127.0.1.1, with no entry in /etc/hosts.
    let run = Cluster::new().machine(0, "--main_process_ip 127.0.257 --ddp_timeout 5").run();
    run.failed(FAILED, "means 127.0.1.1 on machine 0").failed(FAILED, "--main_process_ip");
}

#[test]
fn a_folder_that_cannot_be_made_keeps_no_machine_waiting() {
    let cluster = Cluster::new();
    cluster.sandbox.write("file", "");
    cluster.machine(1, "--output_dir file/out").run().failed(FAILED, "cannot write to file/out");
}

#[test]
fn machine_0_may_listen_elsewhere_than_its_name_says() {
    let cluster = Cluster::new();
    let start = |number, flags, listen_ip| {
        let command = cluster.machine(number, flags).words("--num_processes 4");
        command.env("SHARDTUNE_LISTEN_IP", listen_ip).spawn()
    };
    // Machine 0's second rank follows the variable, and machine 1 ignores it.
    let second = start(1, "--main_process_ip 127.0.0.2", "127.0.0.3");
    assert_rendezvous_completed([start(0, "--main_process_ip 127.0.1.1", "127.0.0.2"), second]);
}

#[test]
fn a_client_without_the_secret_learns_nothing_and_does_not_end_the_job() {
    let cluster = Cluster::new();
    let first = cluster.first_machine();
    let _silent = cluster.connect("127.0.0.1").unwrap();
    cluster.connect("127.0.0.1").unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let version = env!("CARGO_PKG_VERSION");
    let hello = format!(r#"{{"Hello":{{"version":"{version}","world_size":2,"rank":1,"facts":[]}}}}"#);
    let (mut outsider, mut answer) = (cluster.connect("127.0.0.1").unwrap(), Vec::new());
    outsider.write_all(&frame(&hello)).unwrap();
    outsider.read_to_end(&mut answer).unwrap();
    let answer = String::from_utf8_lossy(&answer);
    assert!(!answer.contains("--") && answer.contains("it proved no secret"), "{answer}");
    assert_rendezvous_completed([first, cluster.machine(1, "").spawn()]);
}

#[test]
fn a_rank_sends_no_flags_to_a_program_that_holds_the_port() {
    let cluster = Cluster::new();
    let server = TcpListener::bind(("127.0.0.1", cluster.port)).unwrap();
    server.set_nonblocking(true).unwrap();
    let mut second = cluster.machine(1, "").spawn();
    let (mut stream, _) = second.wait_for("it connects", || server.accept().ok());
    let mut received = Vec::new();
    stream.write_all(&frame(r#""Welcome""#)).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_end(&mut received).unwrap();
    assert!(!String::from_utf8_lossy(&received).contains("--"));
    second.finish().failed(FAILED, "another program listens");
}

#[test]
fn the_secret_is_private_and_is_deleted_once_all_ranks_have_joined() {
    let cluster = Cluster::new();
    let mut first = cluster.first_machine();
    let secret = first.wait_for("it writes a secret", || cluster.new_secret(&[]));
    assert_eq!(fs::symlink_metadata(secret).unwrap().permissions().mode(), 0o100600);
    assert_rendezvous_completed([first, cluster.machine(1, "").spawn()]);
    assert!(cluster.secrets().is_empty());
}

#[test]
fn the_secret_is_neither_sent_nor_printed() {
    let cluster = Cluster::new();
    let mut first = cluster.first_machine();
    let secret = fs::read(first.wait_for("it writes a secret", || cluster.new_secret(&[]))).unwrap();
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    proxy.set_nonblocking(true).unwrap();
    let port = proxy.local_addr().unwrap().port();
    let mut second = cluster.machine(1, &format!("--main_process_port {port}")).spawn();
    let (rank, server) =
        (second.wait_for("it connects", || proxy.accept().ok()).0, cluster.connect("127.0.0.1").unwrap());
    let mut seen = thread::scope(|scope| {
        let sent = scope.spawn(|| forward(&rank, &server));
        [forward(&server, &rank), sent.join().unwrap()].concat()
    });
    for machine in [first, second] {
        let finished = machine.finish().failed(FAILED, "absent.jsonl");
        seen.extend([finished.stdout, finished.stderr].concat().bytes());
    }

    let numbers =
        |write: fn(&u8) -> String, separator| secret.iter().map(write).collect::<Vec<_>>().join(separator);
    let (json, hex) = (numbers(u8::to_string, ","), numbers(|byte| format!("{byte:02x}"), ""));
    let holds = |bytes: &[u8]| seen.windows(bytes.len()).any(|window| window == bytes);
    assert!(holds(b"Proof") && !holds(&secret) && !holds(json.as_bytes()) && !holds(hex.as_bytes()));
}

#[test]
fn a_killed_jobs_secret_is_cleared_and_a_live_jobs_is_not() {
    let cluster = Cluster::new();
    let mut live = cluster.first_machine();
    let lives = live.wait_for("it writes a secret", || cluster.new_secret(&[]));
    let start_another = || cluster.machine(0, "").flag("main_process_port", free_port().to_string()).spawn();

    let mut killed = start_another();
    let stale = killed.wait_for("it writes a secret", || cluster.new_secret(std::slice::from_ref(&lives)));
    drop(killed);
    wait_for("its rank to end", || fs::File::open(&stale).unwrap().try_lock().ok());
    let mut next = start_another();
    next.wait_for("it writes a secret", || cluster.new_secret(&[lives.clone(), stale.clone()]));
    assert!(!stale.exists());
    assert_rendezvous_completed([live, cluster.machine(1, "").spawn()]);
}

#[test]
fn a_machine_without_the_folder_is_not_admitted() {
    let cluster = Cluster::new();
    let first = cluster.first_machine();
    let outsider = cluster.machine(1, "--output_dir elsewhere --ddp_timeout 2").run();
    outsider.failed(FAILED, "--output_dir elsewhere is not shared");
    let second = cluster.machine(1, "").spawn();
    let stderr = first.finish().failed(FAILED, "absent.jsonl").stderr;
    assert!(stderr.contains("--output_dir out is not shared"), "{stderr}");
    second.finish().failed(FAILED, "absent.jsonl");
}

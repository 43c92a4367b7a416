//! The rendezvous over loopback, with a thread standing in for each machine.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use tempfile::TempDir;

use super::handshake::Transcript;
use super::secret::SecretFile;
use super::wire::{Connection, Message, frame};
use super::*;
use crate::Identity;

const TIMEOUT: Duration = Duration::from_secs(60);

/// One test's rendezvous address and shared folder.
struct TestJob {
    address: MasterAddress,
    folder: TempDir,
}

impl TestJob {
    fn new() -> Self {
        Self::at(&TcpListener::bind("127.0.0.1:0").unwrap())
    }

    fn at(listener: &TcpListener) -> Self {
        let port = listener.local_addr().unwrap().port();
        let address = MasterAddress {
            host: "127.0.0.1".into(),
            is_from_flag: true,
            port,
            store_key: None,
            listen_ip: None,
        };
        Self { address, folder: TempDir::new().unwrap() }
    }

    fn config(&self, world_size: usize, seed: u64) -> AdmissionConfig {
        let fingerprints = vec![Fingerprint::new("--bf16", &true), Fingerprint::new("--seed", &seed)];
        AdmissionConfig {
            world_size,
            fingerprints,
            shared_dir: self.folder.path().into(),
            timeout: TIMEOUT,
            warn: |_| {},
        }
    }

    fn start(&self, rank: usize, config: AdmissionConfig) -> JoinHandle<Result<ControlConnection>> {
        let address = self.address.clone();
        let identity = Identity::on_one_machine(rank, config.world_size, "");
        thread::spawn(move || ControlConnection::open(&address, &identity, &config, drop))
    }

    fn connect_all<const N: usize>(&self) -> [ControlConnection; N] {
        std::array::from_fn(|rank| self.start(rank, self.config(N, 1)))
            .map(|rank| rank.join().unwrap().unwrap())
    }

    fn connect(&self) -> TcpStream {
        let place = (&*self.address.host, self.address.port);
        let connect = || TcpStream::connect(place).inspect_err(|_| thread::yield_now());
        std::iter::repeat_with(connect).flatten().next().unwrap()
    }

    /// Sends `messages` after a true proof of the secret.
    fn connect_with_proof(&self, messages: &[Message]) -> Connection {
        let (mut connection, rank_nonce) = (connection(self.connect()), [1; 16]);
        connection.send(&frame(&Message::ClientNonce(rank_nonce))).unwrap();
        let Message::Challenge { secret, nonce, proof } = next(&mut connection) else {
            panic!("no challenge")
        };
        let secret = Secret::read(self.folder.path(), secret).unwrap();
        let transcript = Transcript { rank_nonce, server_nonce: nonce, published_port: None };
        let proof = Message::Proof(handshake::respond(&secret, &transcript, &proof).unwrap());
        [&proof].into_iter().chain(messages).for_each(|message| connection.send(&frame(message)).unwrap());
        connection
    }
}

fn connection(stream: TcpStream) -> Connection {
    Connection::new(stream, wire::MAX_RANK_MESSAGE, TIMEOUT).unwrap()
}

fn next(connection: &mut Connection) -> Message {
    loop {
        match connection.take().unwrap() {
            Some(message) => return message,
            None => connection.fill().unwrap(),
        }
    }
}

fn error(rank: JoinHandle<Result<ControlConnection>>) -> String {
    format!("{:#}", rank.join().unwrap().err().unwrap())
}

#[test]
fn ranks_gather_values_and_finish_together() {
    let job = TestJob::new();
    let connect_all = job.connect_all::<3>();
    assert!(
        TcpListener::bind((&*job.address.host, job.address.port)).is_ok(),
        "the port is closed once all are there"
    );
    thread::scope(|scope| {
        for (rank, control) in connect_all.into_iter().enumerate() {
            scope.spawn(move || {
                for round in 0..20 {
                    assert_eq!(
                        control.gather(&(round + rank), TIMEOUT).unwrap(),
                        [round, round + 1, round + 2]
                    );
                }
                control.finish(TIMEOUT).unwrap();
            });
        }
    });
}

#[test]
fn a_rank_that_differs_is_told_how_and_the_job_goes_on() {
    let job = TestJob::new();
    let first = job.start(0, job.config(2, 1));
    assert!(error(job.start(1, job.config(2, 2))).ends_with("it differs from rank 0 in --seed"));
    assert!(error(job.start(1, job.config(3, 1))).ends_with("it counts 3 ranks, and rank 0 counts 2"));
    assert!(error(job.start(2, job.config(2, 1))).ends_with("the job has no rank 2"));

    let hello = Message::Hello { version: "0.0.1".into(), world_size: 2, rank: 1, fingerprints: Vec::new() };
    let answer = next(&mut job.connect_with_proof(&[hello]));
    assert!(matches!(answer, Message::Refused(reason) if reason.contains("it runs version 0.0.1")));

    assert!(job.start(1, job.config(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn of_two_claims_to_a_rank_one_is_refused() {
    let job = TestJob::new();
    let _first = job.start(0, job.config(3, 1));
    let mut claimants = Vec::from([1, 1].map(|r| job.start(r, job.config(3, 1))));
    let refused = std::iter::repeat_with(|| claimants.iter().position(JoinHandle::is_finished))
        .flatten()
        .next()
        .unwrap();
    assert!(error(claimants.remove(refused)).contains("its own --machine_rank"));
    assert!(job.start(2, job.config(3, 1)).join().unwrap().is_ok());
}

#[test]
fn unknown_clients_do_not_block_admission() {
    let job = TestJob::new();
    let first = job.start(0, job.config(2, 1));
    let words: [&[u8]; 4] =
        [b"", b"GET / HTTP/1.1\r\n\r\n", b"shardtun\xff\xff\xff\xff", b"shardtun\x10\0\0\0{"];
    let say = |words: &&[u8]| {
        let mut unknown = job.connect();
        unknown.write_all(words).map(|()| unknown).unwrap()
    };
    let _unknown: Vec<_> = words.iter().cycle().take(160).map(say).collect();
    assert!(job.start(1, job.config(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn the_right_fingerprints_admit_nobody_without_the_secret() {
    let job = TestJob::new();
    let first = job.start(0, job.config(2, 1));
    let hello = || Message::Hello {
        version: VERSION.into(),
        world_size: 2,
        rank: 1,
        fingerprints: job.config(2, 1).fingerprints,
    };
    let nonce = || Message::ClientNonce([1; 16]);
    for messages in [
        vec![hello()],
        vec![nonce(), hello()],
        vec![nonce(), Message::Proof([0; 32]), hello()],
        vec![nonce(), Message::NoSecret],
        vec![nonce(), Message::Failed("stop".into())],
    ] {
        let (mut unknown, mut answer) = (job.connect(), Vec::new());
        unknown.write_all(&messages.iter().flat_map(frame).collect::<Vec<_>>()).unwrap();
        unknown.read_to_end(&mut answer).unwrap();
        assert!(!String::from_utf8_lossy(&answer).contains("Welcome"));
    }
    assert!(job.start(1, job.config(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn a_server_without_the_secret_is_told_nothing() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = TestJob::at(&server);
    let file = SecretFile::create(job.folder.path()).unwrap();
    let rank = job.start(1, job.config(2, 1));
    let mut impostor = connection(server.accept().unwrap().0);
    assert!(matches!(next(&mut impostor), Message::ClientNonce(_)));
    let challenge = Message::Challenge { secret: file.secret.id(), nonce: [0; 16], proof: [0; 32] };
    impostor.send(&frame(&challenge)).unwrap();
    assert!(error(rank).contains("it cannot prove the job's secret"));
    assert_eq!(impostor.fill().unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn a_secret_that_shows_late_is_waited_for() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (job, elsewhere) = (TestJob::at(&server), TempDir::new().unwrap());
    let file = SecretFile::create(elsewhere.path()).unwrap();
    let rank = job.start(1, job.config(2, 1));
    let challenge = || {
        let mut client = connection(server.accept().unwrap().0);
        let challenge = Verifier::new(&file.secret, None).handle(&next(&mut client)).unwrap().unwrap();
        client.send(&frame(&challenge)).map(|()| client).unwrap()
    };
    assert_eq!(challenge().fill().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    std::fs::rename(elsewhere.path(), job.folder.path()).unwrap();
    let mut client = challenge();
    assert!(matches!([next(&mut client), next(&mut client)], [Message::Proof(_), Message::Hello { .. }]));
    client.send(&frame(&Message::Welcome)).unwrap();
    assert!(rank.join().unwrap().is_ok());
}

#[test]
fn ranks_meet_through_torchruns_store() {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut job = TestJob::at(&store);
    job.address.store_key = Some("k".into());
    // A client's request, with a key of one byte, is answered with a byte for `WAIT` and then the value for `GET`.
    let answer = |mut client: TcpStream, port: &[u8]| {
        client.write_all(&[&[0][..], &2u64.to_le_bytes(), port].concat()).unwrap();
        client.read_to_end(&mut Vec::new()).unwrap();
    };
    let first = job.start(0, job.config(2, 1));
    let (mut publisher, mut set) = (store.accept().unwrap().0, [0; 25]);
    publisher.read_exact(&mut set).unwrap();
    answer(publisher, &set[23..]);
    let second = job.start(1, job.config(2, 1));
    answer(store.accept().unwrap().0, &set[23..]);
    assert!(second.join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn a_missing_rank_times_out() {
    let job = TestJob::new();
    let hasty = || AdmissionConfig { timeout: Duration::from_millis(300), ..job.config(4, 1) };
    assert!(error(job.start(1, hasty())).starts_with("cannot reach rank 0 at 127.0.0.1"));
    assert!(error(job.start(0, hasty())).contains("did not come to the rendezvous"));
}

#[test]
fn a_port_of_another_program_is_named() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = TestJob::at(&server);
    assert!(error(job.start(0, job.config(2, 1))).contains("choose another --main_process_port"));
    let (client, (mut stream, _)) = (job.start(1, job.config(2, 1)), server.accept().unwrap());
    stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    assert!(error(client).starts_with("another program listens"));
}

#[test]
fn all_hear_of_the_first_failure() {
    let [first, second, third] = TestJob::new().connect_all();
    let failure = third.fail(Some("the disk is full")).unwrap();
    assert_eq!(failure.to_string(), "rank 2, on 127.0.0.1, failed: the disk is full");
    assert_eq!(second.gather(&0, TIMEOUT).unwrap_err().downcast_ref(), Some(&failure));
    assert_eq!(first.fail(Some("an echo")), Some(failure));

    let [first, second] = TestJob::new().connect_all();
    drop(second);
    let failure: RemoteFailure = first.finish(TIMEOUT).unwrap_err().downcast().unwrap();
    assert!(failure.is_rank_lost && failure.text.starts_with("rank 1, on 127.0.0.1, ended"));
}

#[test]
fn a_busy_rank_is_aborted() {
    let (job, (sender, aborted)) = (TestJob::new(), mpsc::channel());
    let first = job.start(0, job.config(2, 1));
    let abort = move |failure| sender.send(failure).unwrap();
    let _busy =
        ControlConnection::open(&job.address, &Identity::on_one_machine(1, 2, ""), &job.config(2, 1), abort)
            .unwrap();
    first.join().unwrap().unwrap().fail(Some("no room"));
    assert_eq!(aborted.recv().unwrap().to_string(), "rank 0 failed: no room");
}

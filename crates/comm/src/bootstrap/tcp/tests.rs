//! The rendezvous over loopback, with a thread standing in for each machine.

use std::io::Read;
use std::net::TcpListener;
use std::thread::JoinHandle;

use tempfile::TempDir;

use super::handshake::Transcript;
use super::secret::SecretFile;
use super::*;

const PATIENT: Duration = Duration::from_secs(60);

/// Where one test's job meets.
struct Venue {
    address: MasterAddress,
    folder: TempDir,
}

impl Venue {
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

    fn terms(&self, world_size: usize, seed: u64) -> Terms {
        let fingerprints = vec![Fingerprint::new("--bf16", &true), Fingerprint::new("--seed", &seed)];
        Terms {
            world_size,
            fingerprints,
            shared_dir: self.folder.path().into(),
            patience: PATIENT,
            warn: |_| {},
        }
    }

    fn start(&self, rank: usize, terms: Terms) -> JoinHandle<Result<Link>> {
        let (address, identity) =
            (self.address.clone(), Identity::on_one_machine(rank, terms.world_size, ""));
        thread::spawn(move || Link::open(&address, &identity, &terms, drop))
    }

    fn links<const N: usize>(&self) -> [Link; N] {
        std::array::from_fn(|rank| self.start(rank, self.terms(N, 1)))
            .map(|rank| rank.join().unwrap().unwrap())
    }

    fn call(&self) -> TcpStream {
        let place = (&*self.address.host, self.address.port);
        let connect = || TcpStream::connect(place).inspect_err(|_| thread::yield_now());
        std::iter::repeat_with(connect).flatten().next().unwrap()
    }

    /// Sends `messages` after a true proof of the secret.
    fn call_with_proof(&self, messages: &[Message]) -> Connection {
        let (mut connection, rank_nonce) = (connection(self.call()), [1; 16]);
        connection.send(&frame(&Message::Knock(rank_nonce))).unwrap();
        let Message::Challenge { secret, nonce, proof } = next(&mut connection) else {
            panic!("no challenge")
        };
        let secret = Secret::read(self.folder.path(), secret).unwrap();
        let transcript = Transcript { rank_nonce, chair_nonce: nonce, published_port: None };
        let proof = Message::Proof(handshake::respond(&secret, &transcript, &proof).unwrap());
        [&proof].into_iter().chain(messages).for_each(|message| connection.send(&frame(message)).unwrap());
        connection
    }
}

fn connection(stream: TcpStream) -> Connection {
    Connection::new(stream, wire::FROM_RANK, PATIENT).unwrap()
}

fn next(connection: &mut Connection) -> Message {
    loop {
        match connection.take().unwrap() {
            Some(message) => return message,
            None => connection.fill().unwrap(),
        }
    }
}

fn error(rank: JoinHandle<Result<Link>>) -> String {
    format!("{:#}", rank.join().unwrap().err().unwrap())
}

#[test]
fn ranks_share_values_and_part_in_order() {
    let venue = Venue::new();
    let links = venue.links::<3>();
    assert!(
        TcpListener::bind((&*venue.address.host, venue.address.port)).is_ok(),
        "the port is closed once all are there"
    );
    thread::scope(|scope| {
        for (rank, link) in links.into_iter().enumerate() {
            scope.spawn(move || {
                for round in 0..20 {
                    assert_eq!(link.gather(&(round + rank), PATIENT).unwrap(), [round, round + 1, round + 2]);
                }
                link.finish(PATIENT).unwrap();
            });
        }
    });
}

#[test]
fn a_rank_that_differs_is_told_how_and_the_job_goes_on() {
    let venue = Venue::new();
    let first = venue.start(0, venue.terms(2, 1));
    assert!(error(venue.start(1, venue.terms(2, 2))).ends_with("it differs from rank 0 in --seed"));
    assert!(error(venue.start(1, venue.terms(3, 1))).ends_with("it counts 3 ranks, and rank 0 counts 2"));
    assert!(error(venue.start(2, venue.terms(2, 1))).ends_with("the job has no rank 2"));

    let hello = Message::Hello { version: "0.0.1".into(), world_size: 2, rank: 1, fingerprints: Vec::new() };
    let answer = next(&mut venue.call_with_proof(&[hello]));
    assert!(matches!(answer, Message::Refused(reason) if reason.contains("it runs version 0.0.1")));

    assert!(venue.start(1, venue.terms(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn of_two_claims_to_a_rank_one_is_refused() {
    let venue = Venue::new();
    let (_first, mut twins) =
        (venue.start(0, venue.terms(3, 1)), Vec::from([1, 1].map(|r| venue.start(r, venue.terms(3, 1)))));
    let refused =
        std::iter::repeat_with(|| twins.iter().position(JoinHandle::is_finished)).flatten().next().unwrap();
    assert!(error(twins.remove(refused)).contains("its own --machine_rank"));
    assert!(venue.start(2, venue.terms(3, 1)).join().unwrap().is_ok());
}

#[test]
fn strangers_hold_nobody_up() {
    let venue = Venue::new();
    let first = venue.start(0, venue.terms(2, 1));
    let words: [&[u8]; 4] =
        [b"", b"GET / HTTP/1.1\r\n\r\n", b"shardtun\xff\xff\xff\xff", b"shardtun\x10\0\0\0{"];
    let say = |words: &&[u8]| {
        let mut stranger = venue.call();
        stranger.write_all(words).map(|()| stranger).unwrap()
    };
    let _strangers: Vec<_> = words.iter().cycle().take(160).map(say).collect();
    assert!(venue.start(1, venue.terms(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn the_right_facts_admit_nobody_without_the_secret() {
    let venue = Venue::new();
    let first = venue.start(0, venue.terms(2, 1));
    let hello = || Message::Hello {
        version: VERSION.into(),
        world_size: 2,
        rank: 1,
        fingerprints: venue.terms(2, 1).fingerprints,
    };
    let knock = || Message::Knock([1; 16]);
    for messages in [
        vec![hello()],
        vec![knock(), hello()],
        vec![knock(), Message::Proof([0; 32]), hello()],
        vec![knock(), Message::NoSecret],
        vec![knock(), Message::Failed("stop".into())],
    ] {
        let (mut stranger, mut answer) = (venue.call(), Vec::new());
        stranger.write_all(&messages.iter().flat_map(frame).collect::<Vec<_>>()).unwrap();
        stranger.read_to_end(&mut answer).unwrap();
        assert!(!String::from_utf8_lossy(&answer).contains("Welcome"));
    }
    assert!(venue.start(1, venue.terms(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn a_chair_without_the_secret_is_told_nothing() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let venue = Venue::at(&server);
    let file = SecretFile::create(venue.folder.path()).unwrap();
    let rank = venue.start(1, venue.terms(2, 1));
    let mut impostor = connection(server.accept().unwrap().0);
    assert!(matches!(next(&mut impostor), Message::Knock(_)));
    let challenge = Message::Challenge { secret: file.secret.id(), nonce: [0; 16], proof: [0; 32] };
    impostor.send(&frame(&challenge)).unwrap();
    assert!(error(rank).contains("it cannot prove the job's secret"));
    assert_eq!(impostor.fill().unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn a_secret_that_shows_late_is_waited_for() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (venue, elsewhere) = (Venue::at(&server), TempDir::new().unwrap());
    let file = SecretFile::create(elsewhere.path()).unwrap();
    let rank = venue.start(1, venue.terms(2, 1));
    let challenge = || {
        let mut caller = connection(server.accept().unwrap().0);
        let challenge = Verifier::new(&file.secret, None).handle(&next(&mut caller)).unwrap().unwrap();
        caller.send(&frame(&challenge)).map(|()| caller).unwrap()
    };
    assert_eq!(challenge().fill().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    std::fs::rename(elsewhere.path(), venue.folder.path()).unwrap();
    let mut caller = challenge();
    assert!(matches!([next(&mut caller), next(&mut caller)], [Message::Proof(_), Message::Hello { .. }]));
    caller.send(&frame(&Message::Welcome)).unwrap();
    assert!(rank.join().unwrap().is_ok());
}

#[test]
fn ranks_meet_through_torchruns_store() {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut venue = Venue::at(&store);
    venue.address.store_key = Some("k".into());
    // A client's request, with a key of one byte, is answered with a byte for `WAIT` and then the value for `GET`.
    let answer = |mut client: TcpStream, port: &[u8]| {
        client.write_all(&[&[0][..], &2u64.to_le_bytes(), port].concat()).unwrap();
        client.read_to_end(&mut Vec::new()).unwrap();
    };
    let first = venue.start(0, venue.terms(2, 1));
    let (mut publisher, mut set) = (store.accept().unwrap().0, [0; 25]);
    publisher.read_exact(&mut set).unwrap();
    answer(publisher, &set[23..]);
    let second = venue.start(1, venue.terms(2, 1));
    answer(store.accept().unwrap().0, &set[23..]);
    assert!(second.join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn absence_ends_the_wait() {
    let venue = Venue::new();
    let hasty = || Terms { patience: Duration::from_millis(300), ..venue.terms(4, 1) };
    assert!(error(venue.start(1, hasty())).starts_with("cannot reach rank 0 at 127.0.0.1"));
    assert!(error(venue.start(0, hasty())).contains("did not come to the rendezvous"));
}

#[test]
fn a_port_of_another_program_is_named() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let venue = Venue::at(&server);
    assert!(error(venue.start(0, venue.terms(2, 1))).contains("choose another --main_process_port"));
    let (caller, (mut stream, _)) = (venue.start(1, venue.terms(2, 1)), server.accept().unwrap());
    stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    assert!(error(caller).starts_with("another program listens"));
}

#[test]
fn all_hear_of_the_first_fault() {
    let [first, second, third] = Venue::new().links();
    let failure = third.fail(Some("the disk is full")).unwrap();
    assert_eq!(failure.to_string(), "rank 2, on 127.0.0.1, failed: the disk is full");
    assert_eq!(second.gather(&0, PATIENT).unwrap_err().downcast_ref(), Some(&failure));
    assert_eq!(first.fail(Some("an echo")), Some(failure));

    let [first, second] = Venue::new().links();
    drop(second);
    let failure: RemoteFailure = first.finish(PATIENT).unwrap_err().downcast().unwrap();
    assert!(failure.is_rank_lost && failure.text.starts_with("rank 1, on 127.0.0.1, ended"));
}

#[test]
fn a_rank_that_does_not_look_is_abandoned() {
    let (venue, (sender, abandoned)) = (Venue::new(), mpsc::channel());
    let first = venue.start(0, venue.terms(2, 1));
    let abandon = move |failure| sender.send(failure).unwrap();
    let _busy =
        Link::open(&venue.address, &Identity::on_one_machine(1, 2, ""), &venue.terms(2, 1), abandon).unwrap();
    first.join().unwrap().unwrap().fail(Some("no room"));
    assert_eq!(abandoned.recv().unwrap().to_string(), "rank 0 failed: no room");
}

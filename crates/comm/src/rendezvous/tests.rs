//! The rendezvous over loopback, with a thread standing in for each machine.

use std::io::Read;
use std::net::TcpListener;
use std::thread::JoinHandle;

use super::*;

const PATIENT: Duration = Duration::from_secs(60);

fn free_address() -> Address {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    Address { host: "127.0.0.1".into(), port, store_key: None }
}

fn terms(world_size: usize, seed: u64) -> Terms {
    let facts = vec![Fact::new("--bf16", &true), Fact::new("--seed", &seed)];
    Terms { world_size, facts, patience: PATIENT, warn: |_| {} }
}

fn start(address: &Address, rank: usize, terms: Terms) -> JoinHandle<Result<Link>> {
    let (address, identity) = (address.clone(), Identity::on_one_machine(rank, terms.world_size, ""));
    thread::spawn(move || Link::open(&address, &identity, &terms, drop))
}

fn links<const N: usize>(address: &Address) -> [Link; N] {
    std::array::from_fn(|rank| start(address, rank, terms(N, 1))).map(|rank| rank.join().unwrap().unwrap())
}

fn error(rank: JoinHandle<Result<Link>>) -> String {
    format!("{:#}", rank.join().unwrap().err().unwrap())
}

fn call(address: &Address) -> TcpStream {
    let connect = || TcpStream::connect((&*address.host, address.port)).inspect_err(|_| thread::yield_now());
    std::iter::repeat_with(connect).flatten().next().unwrap()
}

#[test]
fn ranks_share_values_and_part_in_order() {
    let address = free_address();
    let links = links::<3>(&address);
    assert!(
        TcpListener::bind((&*address.host, address.port)).is_ok(),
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
    let address = free_address();
    let first = start(&address, 0, terms(2, 1));
    assert!(error(start(&address, 1, terms(2, 2))).ends_with("it differs from rank 0 in --seed"));
    assert!(error(start(&address, 1, terms(3, 1))).ends_with("it counts 3 ranks, and rank 0 counts 2"));
    assert!(error(start(&address, 2, terms(2, 1))).ends_with("the job has no rank 2"));

    let (mut older, mut answer) = (call(&address), Vec::new());
    let hello = Message::Hello { version: "0.0.1".into(), world_size: 2, rank: 1, facts: Vec::new() };
    older.write_all(&frame(&hello)).and_then(|()| older.read_to_end(&mut answer)).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("it runs version 0.0.1"));

    assert!(start(&address, 1, terms(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn of_two_claims_to_a_rank_one_is_refused() {
    let address = free_address();
    let (_first, mut twins) =
        (start(&address, 0, terms(3, 1)), Vec::from([1, 1].map(|r| start(&address, r, terms(3, 1)))));
    let refused =
        std::iter::repeat_with(|| twins.iter().position(JoinHandle::is_finished)).flatten().next().unwrap();
    assert!(error(twins.remove(refused)).contains("its own --machine_rank"));
    assert!(start(&address, 2, terms(3, 1)).join().unwrap().is_ok());
}

#[test]
fn strangers_hold_nobody_up() {
    let address = free_address();
    let first = start(&address, 0, terms(2, 1));
    let words: [&[u8]; 4] =
        [b"", b"GET / HTTP/1.1\r\n\r\n", b"shardtun\xff\xff\xff\xff", b"shardtun\x10\0\0\0{"];
    let say = |words: &&[u8]| {
        let mut stranger = call(&address);
        stranger.write_all(words).map(|()| stranger).unwrap()
    };
    let _strangers: Vec<_> = words.iter().cycle().take(160).map(say).collect();
    assert!(start(&address, 1, terms(2, 1)).join().unwrap().is_ok() && first.join().unwrap().is_ok());
}

#[test]
fn absence_ends_the_wait() {
    let hasty = || Terms { patience: Duration::from_millis(300), ..terms(4, 1) };
    assert!(error(start(&free_address(), 1, hasty())).starts_with("cannot reach rank 0 at 127.0.0.1"));
    assert!(error(start(&free_address(), 0, hasty())).contains("did not come to the rendezvous"));
}

#[test]
fn a_port_of_another_program_is_named() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = Address { port: server.local_addr().unwrap().port(), ..free_address() };
    assert!(error(start(&address, 0, terms(2, 1))).contains("choose another --main_process_port"));
    let (caller, (mut stream, _)) = (start(&address, 1, terms(2, 1)), server.accept().unwrap());
    stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    assert!(error(caller).starts_with("another program listens"));
}

#[test]
fn all_hear_of_the_first_fault() {
    let [first, second, third] = links(&free_address());
    let fault = third.fail(Some("the disk is full")).unwrap();
    assert_eq!(fault.to_string(), "rank 2, on 127.0.0.1, failed: the disk is full");
    assert_eq!(second.gather(&0, PATIENT).unwrap_err().downcast_ref(), Some(&fault));
    assert_eq!(first.fail(Some("an echo")), Some(fault));

    let [first, second] = links(&free_address());
    drop(second);
    let fault: Fault = first.finish(PATIENT).unwrap_err().downcast().unwrap();
    assert!(fault.is_loss && fault.text.starts_with("rank 1, on 127.0.0.1, ended"));
}

#[test]
fn a_rank_that_does_not_look_is_abandoned() {
    let (address, (sender, abandoned)) = (free_address(), mpsc::channel());
    let first = start(&address, 0, terms(2, 1));
    let abandon = move |fault| sender.send(fault).unwrap();
    let _busy = Link::open(&address, &Identity::on_one_machine(1, 2, ""), &terms(2, 1), abandon).unwrap();
    first.join().unwrap().unwrap().fail(Some("no room"));
    assert_eq!(abandoned.recv().unwrap().to_string(), "rank 0 failed: no room");
}

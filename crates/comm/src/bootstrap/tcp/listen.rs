//! Opens rank 0's listeners, on the address that was named.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::address::LISTEN_IP;
use super::{AdmissionConfig, MasterAddress, RETRY_INTERVAL, WARN_AFTER};

/// How long a name may still mean the machine that rank 0 ran on before a restart.
const STALE_DNS_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns at least one listener. All have the same port.
pub(super) fn open(address: &MasterAddress, config: &AdmissionConfig) -> Result<Vec<TcpListener>> {
    let port = if address.store_key.is_some() { 0 } else { address.port };
    let Some(ip) = address.listen_ip else { return open_host(address, port, config) };
    let listeners = bind_own(vec![(ip, port).into()], port)?;
    ensure!(!listeners.is_empty(), "{LISTEN_IP} is {ip}, which is not this machine's address; {}", remedy());
    Ok(listeners)
}

/// Says where rank 0 listens, for a user whose other machines do not connect.
pub(super) fn describe(listeners: &[TcpListener]) -> io::Result<String> {
    let addresses = listeners.iter().map(TcpListener::local_addr).collect::<io::Result<Vec<_>>>()?;
    let list = addresses.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(" and ");
    if addresses.iter().all(|socket_address| socket_address.ip().is_unspecified()) {
        return Ok(format!("Rank 0 listens on {list}"));
    }
    Ok(format!("Rank 0 listens only on {list}; if the other machines call another address, {}", remedy()))
}

fn remedy() -> String {
    format!(
        "give machine 0 its own address on their network as --main_process_ip, or set {LISTEN_IP}=0.0.0.0 to listen \
         on all"
    )
}

/// Resolves `host`. It retries until the timeout, since a scheduler may register the name only once rank 0 runs.
fn look_up(host: &str, config: &AdmissionConfig) -> Result<Vec<SocketAddr>> {
    let (start, mut warned) = (Instant::now(), false);
    loop {
        let problem = match (host, 0).to_socket_addrs() {
            Ok(addresses) => return Ok(addresses.collect()),
            Err(error) => {
                format!("rank 0 cannot find the address of {host}: {error}. Correct the name, {}", remedy())
            }
        };
        ensure!(start.elapsed() < config.timeout, problem);
        if start.elapsed() > WARN_AFTER && !std::mem::replace(&mut warned, true) {
            (config.warn)(&problem);
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

/// The other machines may know any one of the addresses that the host has here.
fn open_host(address: &MasterAddress, port: u16, config: &AdmissionConfig) -> Result<Vec<TcpListener>> {
    let (host, start) = (&address.host, Instant::now());
    let is_name = host.parse::<IpAddr>().is_err();
    let listeners = loop {
        let listeners = bind_own(look_up(host, config)?, port)?;
        if !listeners.is_empty() {
            break listeners;
        }
        ensure!(
            is_name && start.elapsed() < STALE_DNS_TIMEOUT.min(config.timeout),
            "rank 0 cannot listen on {host}, which is not an address of this machine, as behind NAT; {}",
            remedy()
        );
        thread::sleep(RETRY_INTERVAL);
    };
    let ips = listeners.iter().map(|listener| Ok(listener.local_addr()?.ip())).collect::<Result<Vec<_>>>()?;
    let Some(all) = wildcard_for(host, address.is_from_flag, &ips)? else { return Ok(listeners) };
    (config.warn)(&format!(
        "{host} means {} on machine 0, so rank 0 listens on all its addresses; set {LISTEN_IP} to choose one",
        ips[0]
    ));
    drop(listeners);
    Ok(vec![TcpListener::bind((all, port))?])
}

/// Debian's /etc/hosts gives a machine's own name 127.0.1.1, while the other machines get its real address. A user who
/// gave that name can give the address. A launcher's name stands for the machine, so this returns the wildcard.
fn wildcard_for(host: &str, is_from_flag: bool, ips: &[IpAddr]) -> Result<Option<IpAddr>> {
    let is_deliberate = host.parse::<IpAddr>().is_ok() || host.to_lowercase().contains("localhost");
    if is_deliberate || !ips.iter().all(is_local) {
        return Ok(None);
    }
    ensure!(
        !is_from_flag,
        "{host} means {} on machine 0 (see /etc/hosts), where no other machine can reach it; {}",
        ips[0],
        remedy()
    );
    Ok(Some(if ips.iter().any(IpAddr::is_ipv4) {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    }))
}

/// Whether the address is one that other machines cannot reach.
fn is_local(ip: &IpAddr) -> bool {
    ip.is_loopback() || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Binds those of `addresses` that are this machine's.
fn bind_own(mut addresses: Vec<SocketAddr>, mut port: u16) -> Result<Vec<TcpListener>> {
    addresses.sort();
    addresses.dedup();
    let mut listeners = Vec::new();
    for mut socket_address in addresses {
        socket_address.set_port(port);
        match TcpListener::bind(socket_address) {
            Ok(listener) => {
                port = listener.local_addr()?.port();
                listeners.push(listener);
            }
            Err(error) if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) => {
                return Err(error).context(format!(
                    "rank 0 cannot listen on port {port}; choose another --main_process_port"
                ));
            }
            Err(_) => {}
        }
    }
    Ok(listeners)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This address is reserved for documentation, so it is no machine's own.
    const FOREIGN: &str = "203.0.113.1";

    #[test]
    fn each_own_address_of_a_name_is_bound_on_one_port() {
        let addresses = ["127.0.0.1", FOREIGN, "127.0.0.2", "127.0.0.1"]
            .map(|ip| SocketAddr::new(ip.parse().unwrap(), 0));
        let listeners = bind_own(addresses.to_vec(), 0).unwrap();
        let bound: Vec<_> = listeners.iter().map(|listener| listener.local_addr().unwrap()).collect();
        assert_eq!(bound, [[127, 0, 0, 1], [127, 0, 0, 2]].map(|ip| (ip, bound[0].port()).into()));
    }

    #[test]
    fn only_a_launchers_name_that_means_loopback_is_widened() {
        let [loopback, real] = ["127.0.1.1", FOREIGN].map(|ip| ip.parse().unwrap());
        let error = wildcard_for("node0", true, &[loopback]).unwrap_err().to_string();
        assert!(error.starts_with("node0 means 127.0.1.1") && error.contains(LISTEN_IP), "{error}");
        assert_eq!(wildcard_for("node0", false, &[loopback]).unwrap(), Some(Ipv4Addr::UNSPECIFIED.into()));
        for (host, ips) in
            [("127.0.1.1", &[loopback][..]), ("localhost", &[loopback]), ("node0", &[loopback, real])]
        {
            assert_eq!(wildcard_for(host, false, ips).unwrap(), None);
        }
    }
}

//! Finds the rendezvous address in the flags, or else in the launcher's variables.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result};

/// This is a variable and not a flag, so that a cluster's administrator can set it once for all jobs.
pub(super) const LISTEN_IP: &str = "SHARDTUNE_LISTEN_IP";
const DEFAULT_PORT: u16 = 29500;
/// Slurm's jobs get a port each from these, which lie below those that the kernel gives to clients.
const SLURM_PORTS: std::ops::Range<u64> = 20000..29000;

/// Rank 0's machine and port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MasterAddress {
    pub(crate) host: String,
    /// Whether the user named the host, and not the launcher.
    pub(super) is_from_flag: bool,
    pub(crate) port: u16,
    /// If torchrun's store holds the port, rank 0 publishes another port under this key.
    pub(super) store_key: Option<String>,
    /// The address that rank 0's machine uses in place of `host`, if the user named one.
    pub(crate) listen_ip: Option<IpAddr>,
}

impl fmt::Display for MasterAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.host, self.port)
    }
}

impl MasterAddress {
    /// `host` and `port` are `--main_process_ip` and `--main_process_port`.
    pub fn find(host: Option<&str>, port: Option<u16>) -> Result<Self> {
        Self::from_variables(host, port, |name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(
        host: Option<&str>,
        port: Option<u16>,
        get: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let is_from_flag = host.is_some();
        let nodes = || get("SLURM_STEP_NODELIST").or_else(|| get("SLURM_JOB_NODELIST"));
        let host = (host.map(str::to_owned).or_else(|| get("MASTER_ADDR")))
            .or_else(|| nodes().map(|nodes| first_node(&nodes)))
            .context(
                "a job on several machines needs --main_process_ip or MASTER_ADDR: the address of rank 0's",
            )?;
        let parse = |text: String| {
            (text.parse().ok().filter(|&port| port > 0))
                .with_context(|| format!("MASTER_PORT is {text:?}, not a port"))
        };
        let master_port = get("MASTER_PORT").map(parse).transpose()?;
        let slurm_port = || {
            let number = |name| get(name)?.parse::<u64>().ok();
            let step =
                number("SLURM_JOB_ID")?.wrapping_mul(31).wrapping_add(number("SLURM_STEP_ID").unwrap_or(0));
            Some((SLURM_PORTS.start + step % (SLURM_PORTS.end - SLURM_PORTS.start)) as u16)
        };
        let port = port.or(master_port).or_else(slurm_port).unwrap_or(DEFAULT_PORT);
        let is_taken =
            get("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True") && master_port == Some(port);
        // The store outlives a restart, whose ranks must not read the port of those before them.
        let attempt =
            ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"].map(|name| get(name).unwrap_or_default());
        let parse_ip = |text: String| {
            let ip = text.trim_matches(['[', ']']).parse().ok();
            ip.with_context(|| format!("{LISTEN_IP} is {text:?}; give an IP address, or 0.0.0.0 for all"))
        };
        Ok(Self {
            listen_ip: get(LISTEN_IP).map(parse_ip).transpose()?,
            host: host.trim_matches(['[', ']']).to_owned(),
            is_from_flag,
            port,
            store_key: is_taken.then(|| format!("/shardtune/{}", attempt.join("/"))),
        })
    }
}

/// Returns the first node of a Slurm node list: `gpu[07-12,20],cpu3` begins with `gpu07`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    while let Some((plain, range)) = rest.split_once('[').filter(|(plain, _)| !plain.contains(',')) {
        let (numbers, after) = range.split_once(']').unwrap_or((range, ""));
        name.extend([plain].into_iter().chain(numbers.split([',', '-']).next()));
        rest = after;
    }
    name.extend(rest.split(',').next());
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(host: Option<&str>, port: Option<u16>, variables: &str) -> Result<MasterAddress> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        MasterAddress::from_variables(host, port, |name| {
            pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn flags_win_over_torchrun_and_torchrun_over_slurm() {
        let slurm = "SLURM_JOB_NODELIST=n[1-4] SLURM_STEP_NODELIST=n[3-4] SLURM_JOB_ID=10 SLURM_STEP_ID=2";
        let both = format!("MASTER_ADDR=head MASTER_PORT=1234 {slurm}");
        let place = |host, port, variables| find(host, port, variables).unwrap().to_string();
        assert_eq!(place(Some("[::1]"), Some(7), &both), "::1 port 7");
        assert_eq!(place(None, None, &both), "head port 1234");
        assert_eq!(place(None, None, slurm), "n3 port 20312");
        assert_eq!(place(Some("head"), None, ""), "head port 29500");
        assert!(find(None, None, "").unwrap_err().to_string().contains("--main_process_ip"));
        assert!(find(Some("head"), None, "MASTER_PORT=0").unwrap_err().to_string().contains("MASTER_PORT"));
    }

    #[test]
    fn the_store_is_used_only_where_it_holds_the_port() {
        let torchrun =
            "MASTER_ADDR=head MASTER_PORT=1234 TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=a";
        let key = |port, restarts| {
            find(None, port, &format!("{torchrun} TORCHELASTIC_RESTART_COUNT={restarts}")).unwrap().store_key
        };
        assert!(key(None, 0).is_some() && key(None, 0) != key(None, 1));
        assert_eq!([key(Some(1234), 0), key(Some(1235), 0)], [key(None, 0), None]);
    }

    #[test]
    fn the_address_to_listen_on_is_an_ip_address() {
        let listen_ip = |text| find(Some("head"), None, &format!("{LISTEN_IP}={text}")).map(|a| a.listen_ip);
        assert_eq!(listen_ip("[::]").unwrap(), "::".parse().ok());
        assert!(listen_ip("eth0").unwrap_err().to_string().starts_with("SHARDTUNE_LISTEN_IP is \"eth0\""));
    }

    #[test]
    fn slurms_lists_are_read() {
        let lists = ["solo", "a,b[1-2]", "gpu[07-12,20],cpu3", "r[2,4]n[08-09]-ib,x[1]", "cut[3"];
        assert_eq!(lists.map(first_node), ["solo", "a", "gpu07", "r2n08-ib", "cut3"]);
    }
}

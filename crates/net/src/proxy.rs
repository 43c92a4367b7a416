//! `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`. Where curl, Go and httpx differ, the majority is followed.
//!
//! reqwest's own reading lets an empty upper-case variable hide the lower-case one, ignores a proxy that it
//! cannot parse, and knows neither ports in `no_proxy` nor that `*` covers IP addresses.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use reqwest::{Proxy, Url};

const SCHEMES: [&str; 6] = ["http", "https", "socks4", "socks4a", "socks5", "socks5h"];

pub fn proxy_from_env() -> Result<Proxy> {
    let rules = Rules::read(|name| std::env::var(name).ok())?;
    Ok(Proxy::custom(move |url| rules.proxy_for(url).cloned()))
}

struct Rules {
    http: Option<Url>,
    https: Option<Url>,
    exempt: String,
}

impl Rules {
    fn read(env: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let var = |name: &str| {
            [name, &name.to_uppercase()].into_iter().filter_map(&env).find(|value| !value.trim().is_empty())
        };
        let proxy = |name| {
            let given = [name, "all_proxy"].into_iter().find_map(|name| Some((name, var(name)?)));
            given.map(|(name, value)| parse(name, value.trim())).transpose()
        };
        let exempt = var("no_proxy").unwrap_or_default().to_lowercase();
        Ok(Self { http: proxy("http_proxy")?, https: proxy("https_proxy")?, exempt })
    }

    fn proxy_for(&self, url: &Url) -> Option<&Url> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        proxy.as_ref().filter(|_| !self.exempt.split([',', ' ']).any(|entry| covers(entry, url)))
    }
}

/// The error leaves the value out, since it may hold a password.
fn parse(name: &str, value: &str) -> Result<Url> {
    let url = if value.contains("://") { Url::parse(value) } else { Url::parse(&format!("http://{value}")) };
    url.ok()
        .filter(|url| SCHEMES.contains(&url.scheme()) && url.has_host())
        .with_context(|| format!("{name} is not the address of a proxy, such as http://proxy:3128"))
}

/// Whether an entry of `no_proxy` covers `url`.
fn covers(entry: &str, url: &Url) -> bool {
    let port = url.port_or_known_default().map(|port| format!(":{port}")).unwrap_or_default();
    let name = entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['[', ']']);
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if name == "*" {
        return true;
    }
    if let Ok(address) = host.parse::<IpAddr>() {
        return name.parse() == Ok(address) || name.parse::<IpNet>().is_ok_and(|net| net.contains(&address));
    }
    let domain = name.trim_start_matches(['*', '.']);
    !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(env: &str) -> Result<Rules> {
        Rules::read(|name| {
            env.split(';').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        })
    }

    fn chosen(env: &str, url: &str) -> Option<String> {
        Some(rules(env).unwrap().proxy_for(&url.parse().unwrap())?.host_str()?.to_owned())
    }

    #[test]
    fn each_scheme_has_its_own_variable() {
        for (env, for_http, for_https) in [
            ("http_proxy=http://a", Some("a"), None),
            ("HTTPS_PROXY=a:3128", None, Some("a")),
            ("ALL_PROXY=socks5h://a;https_proxy=http://me:pw@b", Some("a"), Some("b")),
            ("HTTPS_PROXY=http://a;https_proxy=http://b", None, Some("b")),
            ("HTTPS_PROXY=;https_proxy=http://b;http_proxy=;HTTP_PROXY=a", Some("a"), Some("b")),
        ] {
            assert_eq!(chosen(env, "http://hub.example").as_deref(), for_http, "{env}");
            assert_eq!(chosen(env, "https://hub.example").as_deref(), for_https, "{env}");
        }
    }

    #[test]
    fn no_proxy_takes_domains_addresses_networks_and_ports() {
        for (list, host, is_exempt) in [
            ("corp.example", "hub.corp.example", true),
            ("other, CORP.example", "corp.example", true),
            (".corp.example", "hub.corp.example", true),
            ("*.corp.example", "hub.corp.example", true),
            ("corp.example,", "notcorp.example", false),
            ("corp.example:443", "corp.example", true),
            ("corp.example:443", "corp.example:8443", false),
            ("*", "10.1.2.3", true),
            ("10.0.0.0/8", "10.1.2.3", true),
            ("10.0.0.0/16,2.3", "10.1.2.3", false),
            ("10.1.2.3:81", "10.1.2.3:81", true),
            ("::1", "[::1]", true),
            ("[::1]:81", "[::1]:81", true),
        ] {
            let proxy = chosen(&format!("all_proxy=a;NO_PROXY={list}"), &format!("https://{host}"));
            assert_eq!(proxy.is_none(), is_exempt, "{list} for {host}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_refused_and_not_quoted() {
        let error = rules("all_proxy=ftp://me:s3cret@a").err().unwrap().to_string();
        assert!(error.contains("all_proxy") && !error.contains("s3cret"), "{error}");
    }
}

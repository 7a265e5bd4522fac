//! Reads addresses, and finds the one to advertise from the host's interfaces and routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::{fs, io};

use muster_api::{DEFAULT_PORT, Error, ErrorKind, Result};
use socket2::{Domain, Socket, Type};

/// How the names begin of interfaces that lead to containers or virtual machines. Every node may have the same
/// address on one.
const INWARD: [&str; 9] = ["docker", "podman", "cni", "virbr", "lxcbr", "lxdbr", "incusbr", "kube-", "nodelocaldns"];

/// The kernel's flags for an IPv6 address that will not last: temporary, failed and deprecated.
const FLEETING: u32 = 0x01 | 0x08 | 0x20;

/// An interface's name, and one of its addresses.
type Candidate = (String, IpAddr);

/// Every address of the host, in both families unless the kernel has no IPv6.
pub fn any() -> IpAddr {
    match Socket::new(Domain::IPV6, Type::DGRAM, None) {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// Reads `ADDR[:PORT]`, where an IPv6 address needs its brackets only before a port.
pub fn parse(text: &str, default_port: u16) -> Option<SocketAddr> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    text.parse().ok().or_else(|| Some((bare.parse::<IpAddr>().ok()?, default_port).into())).map(canonical)
}

/// A dual-stack socket writes an IPv4 address as an IPv6 one.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Refuses a `HOST[:PORT]` that the resolver would read as another address than was meant: it takes `10.0.0.010` for
/// 10.0.0.8, and `7411` for 0.0.28.243. No host's name ends in a number.
pub fn check_name(name: &str) -> io::Result<()> {
    let last = name.split(':').next().and_then(|host| host.rsplit('.').next()).unwrap_or_default().to_ascii_lowercase();
    let is_number = last.strip_prefix("0x").map_or(last.parse::<u64>(), |hex| u64::from_str_radix(hex, 16)).is_ok();
    if is_number && parse(name.split(':').next().unwrap_or(name), 0).or(parse(name, 0)).is_none() {
        return Err(io::Error::other("an IPv4 address is four numbers from 0 to 255, without leading zeros"));
    }
    Ok(())
}

/// The addresses of `HOST[:PORT]`.
pub async fn look_up(name: &str) -> io::Result<Vec<SocketAddr>> {
    check_name(name)?;
    match parse(name, DEFAULT_PORT) {
        Some(address) => Ok(vec![address]),
        None if name.contains(':') => tokio::net::lookup_host(name).await.map(Iterator::collect),
        None => tokio::net::lookup_host((name, DEFAULT_PORT)).await.map(Iterator::collect),
    }
}

/// Where other daemons can reach a socket that is bound to `bound`.
pub fn advertised(bound: SocketAddr) -> Result<SocketAddr> {
    if !bound.ip().is_unspecified() {
        return Ok(bound);
    }
    let mut candidates = candidates()
        .map_err(|cause| Error::system("list this host's addresses", format!("{cause}; pass --advertise ADDR")))?;
    candidates.retain(|(_, ip)| bound.is_ipv6() || ip.is_ipv4());
    let [v4, v6, flags] = ["route", "ipv6_route", "if_inet6"]
        .map(|table| fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default());
    let fleeting = fleeting(&flags);
    candidates.sort_by_key(|(_, ip)| (ip.is_ipv6(), fleeting.contains(ip)));
    let ip = outward(&candidates, &default_interfaces(&v4, &v6), own_name).map_err(unless_early)?;
    Ok(SocketAddr::new(ip, bound.port()))
}

/// An error that a missing network would explain, or else that it is missing, which waiting may cure.
pub fn unless_early(error: Error) -> Error {
    if candidates().is_ok_and(|candidates| candidates.iter().all(|(name, _)| is_inward(name))) {
        return Error::new(ErrorKind::Unreachable, format!("the network is not up: {error}"));
    }
    error
}

fn candidates() -> io::Result<Vec<Candidate>> {
    let usable = |found: &if_addrs::Interface| found.is_oper_up() && !found.is_loopback() && !found.is_link_local();
    Ok(if_addrs::get_if_addrs()?.into_iter().filter(usable).map(|found| (found.name.clone(), found.ip())).collect())
}

/// The length of the prefix of the subnet in which this host has `ip`. An address that it lacks is a subnet of its own.
pub fn prefix_len(ip: IpAddr) -> u32 {
    let found = if_addrs::get_if_addrs().unwrap_or_default().into_iter().find(|found| found.ip() == ip);
    found.map_or(u32::MAX, |found| match found.addr {
        if_addrs::IfAddr::V4(address) => address.prefixlen.into(),
        if_addrs::IfAddr::V6(address) => address.prefixlen.into(),
    })
}

fn is_inward(interface: &str) -> bool {
    // Docker names the bridge of each further network after its id.
    let id = interface.strip_prefix("br-").filter(|id| id.len() == 12);
    INWARD.iter().any(|start| interface.starts_with(start)) || id.is_some_and(|id| hex::decode(id).is_ok())
}

/// What the host's own name resolves to.
fn own_name() -> Vec<IpAddr> {
    let found = (&*rustix::system::uname().nodename().to_string_lossy(), 0).to_socket_addrs();
    found.into_iter().flatten().map(|address| address.ip()).collect()
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split_whitespace().collect())
}

fn fleeting(table: &str) -> Vec<IpAddr> {
    let fleeting = rows(table).filter_map(|row| match row[..] {
        [address, _, _, _, flags, _] if u32::from_str_radix(flags, 16).ok()? & FLEETING != 0 => {
            Some(Ipv6Addr::from_bits(u128::from_str_radix(address, 16).ok()?).into())
        }
        _ => None,
    });
    fleeting.collect()
}

/// The interfaces of the default routes in the kernel's tables: IPv4's first, and the cheapest first.
fn default_interfaces<'a>(v4: &'a str, v6: &'a str) -> Vec<&'a str> {
    let v4 = rows(v4).filter_map(|row| match row[..] {
        [name, "00000000", _, _, _, _, metric, "00000000", ..] => Some((4, metric.parse().ok()?, name)),
        _ => None,
    });
    let v6 = rows(v6).filter_map(|row| match row[..] {
        [_, "00", _, _, _, metric, _, _, _, name] if name != "lo" => {
            Some((6, u32::from_str_radix(metric, 16).ok()?, name))
        }
        _ => None,
    });
    let mut defaults: Vec<_> = v4.chain(v6).collect();
    defaults.sort_unstable();
    defaults.into_iter().map(|(_, _, name)| name).collect()
}

/// The first address of a default route's interface, else of the only one that leads out, else the one that the
/// host's name has.
fn outward(candidates: &[Candidate], defaults: &[&str], own_name: impl FnOnce() -> Vec<IpAddr>) -> Result<IpAddr> {
    let leading_out: Vec<&Candidate> = candidates.iter().filter(|(name, _)| !is_inward(name)).collect();
    let routed = defaults.iter().find_map(|default| candidates.iter().find(|(name, _)| name == default));
    let only = leading_out.first().copied().filter(|(first, _)| leading_out.iter().all(|(name, _)| name == first));
    let named = || {
        let named = if leading_out.is_empty() { Vec::new() } else { own_name() };
        leading_out.iter().copied().find(|(_, ip)| named.contains(ip))
    };
    routed.or(only).or_else(named).map(|&(_, ip)| ip).ok_or_else(|| {
        let listed: Vec<String> = candidates.iter().map(|(name, ip)| format!("{ip} on {name}")).collect();
        let listed = if listed.is_empty() { "only loopback".to_owned() } else { listed.join(", ") };
        Error::invalid(
            "advertise",
            format!("cannot tell where others reach this host ({listed}): pass --advertise ADDR"),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_tables_are_read() {
        let v4 = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\n\
                  docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\n\
                  eth0\t00000000\t010200C0\t0003\t0\t0\t600\t00000000\t0\n\
                  eth1\t00000000\t010200C0\t0003\t0\t0\t90\t00000000\t0\n";
        let (none, one) = ("0".repeat(32), format!("20010db8{:024}", 1));
        let v6 = format!(
            "{one} 40 {none} 00 {none} 00000100 00000001 00000000 00000001 ib0\n\
             {none} 00 {none} 00 {one} 0000000a 00000001 00000000 00000003 eth2\n\
             {none} 00 {none} 00 {none} ffffffff 00000001 00000000 00200200 lo\n"
        );
        assert_eq!(default_interfaces(v4, &v6), ["eth1", "eth0", "eth2"]);
        let flags = format!("{one} 02 40 00 01 eth0\n20010db8{:024} 02 40 00 80 eth0\n", 2);
        assert_eq!(fleeting(&flags), ["2001:db8::1".parse::<IpAddr>().unwrap()]);
    }

    #[test]
    fn an_address_is_never_guessed() {
        let all =
            [("docker0", "172.17.0.1"), ("br-0123456789ab", "172.18.0.1"), ("eth0", "192.0.2.5"), ("ib0", "10.0.0.5")]
                .map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        assert_eq!(outward(&all, &["wg0", "ib0"], Vec::new).unwrap(), all[3].1);
        assert_eq!(outward(&all[..3], &[], Vec::new).unwrap(), all[2].1);
        assert_eq!(outward(&all, &[], || vec![all[0].1, all[3].1]).unwrap(), all[3].1);
        for unclear in [&all[..], &all[..1], &[]] {
            let error = outward(unclear, &[], || vec![Ipv4Addr::new(127, 0, 1, 1).into()]).unwrap_err();
            assert!(error.to_string().contains("--advertise"));
        }
    }
}

//! Where a node is in the network.

use std::{env, fmt, str::FromStr};

/// Far more than any network has.
const MOST_LEVELS: usize = 16;
const MOST_BYTES: usize = 256;

/// The names of the parts of the network that a node is in, from the top down, such as `zone-a/rack3`. It may have none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location(String);

impl Location {
    /// The name at a level, from 0 at the top.
    pub fn level(&self, level: usize) -> Option<&str> {
        self.0.split_terminator('/').nth(level)
    }

    /// Whether it has no level.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The switches above this process's node, if Slurm started it and has a topology.
    pub fn from_slurm() -> Location {
        let [address, pattern] = ["SLURM_TOPOLOGY_ADDR", "SLURM_TOPOLOGY_ADDR_PATTERN"].map(env::var);
        Location::from_topology(&address.unwrap_or_default(), &pattern.unwrap_or_default())
    }

    /// The pattern has a word for each name in the address. The node's name comes last, and may have dots of its own.
    fn from_topology(address: &str, pattern: &str) -> Location {
        let names = address.split('.').zip(pattern.split_terminator('.'));
        let above: Vec<&str> = names.take_while(|&(_, kind)| kind.trim() != "node").map(|(name, _)| name).collect();
        above.join("/").parse().unwrap_or_default()
    }
}

impl FromStr for Location {
    type Err = String;

    /// Leaves out blank levels, which a template makes of a label that a node lacks.
    fn from_str(text: &str) -> Result<Location, String> {
        let levels: Vec<&str> = text.split('/').map(str::trim).filter(|level| !level.is_empty()).collect();
        let location = levels.join("/");
        if levels.len() > MOST_LEVELS || location.len() > MOST_BYTES {
            Err(format!("a location has at most {MOST_LEVELS} levels and {MOST_BYTES} bytes"))
        } else if location.contains(char::is_control) {
            Err("a location is one line of names, such as zone-a/rack3".to_owned())
        } else {
            Ok(Location(location))
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_address_gives_its_switches_without_the_node() {
        for (address, pattern, location) in [
            ("core.s[0-1].leaf3.n17", "switch.switch.switch.node", "core/s[0-1]/leaf3"),
            (".leaf3.n17.example.org", "switch.switch.node", "leaf3"),
            ("b2.n17", "block.node", "b2"),
            ("n17.example.org", "node", ""),
            ("leaf3.n17", "", ""),
        ] {
            assert_eq!(Location::from_topology(address, pattern).to_string(), location);
        }
    }

    #[test]
    fn blanks_do_not_count_and_absurd_locations_are_refused() {
        assert_eq!(" /zone a / rack3/\r".parse::<Location>().unwrap().to_string(), "zone a/rack3");
        assert_eq!("/".parse::<Location>().unwrap().level(0), None);
        for text in ["a/".repeat(17), "a".repeat(257), "a\nb".to_owned()] {
            assert!(text.parse::<Location>().is_err(), "{text}");
        }
    }
}

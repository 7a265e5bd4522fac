//! Which settings a running daemon can change.

use super::Config;

/// The settings that differ between a running daemon and a configuration that was read later.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// Those that hold from now on. Running jobs keep the limits that they started with.
    pub applied: Vec<&'static str>,
    /// Those that only a new daemon can apply, which may take this one over.
    pub need_take_over: Vec<&'static str>,
    /// Those that need this daemon to stop first.
    pub need_restart: Vec<&'static str>,
}

impl Config {
    /// Takes from `new` what a running daemon can change.
    pub(crate) fn update(&mut self, new: Config) -> Changes {
        fn take<T: PartialEq>(own: &mut T, new: T) -> bool {
            let differs = *own != new;
            *own = new;
            differs
        }
        fn named<const N: usize>(settings: [(&'static str, bool); N]) -> Vec<&'static str> {
            settings.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
        }
        // Every field is named, so that a new one cannot be forgotten.
        let Config {
            socket,
            listen,
            also_listen,
            advertise,
            location,
            key,
            transport,
            plaintext,
            direct_links,
            threads,
            early_budget,
            failure_timeout,
            drain_timeout,
            profile,
            inline_limit,
            max_ranks,
            max_groups,
            max_boards,
            max_in_flight,
            max_arena,
            metrics,
            log_format,
        } = new;
        let (had_port, has_port) = (self.key.is_some(), key.is_some());
        let keeps_addresses = self.listen == listen && also_listen.starts_with(&self.also_listen);
        Changes {
            need_restart: named([
                ("socket", self.socket != socket),
                ("listen", had_port && !keeps_addresses),
                ("key-file", had_port && !has_port),
            ]),
            need_take_over: named([
                ("key-file", !had_port && has_port),
                ("listen", had_port && keeps_addresses && self.also_listen != also_listen),
                ("advertise", self.advertise != advertise),
                ("transport", self.transport != transport),
                ("plaintext", self.plaintext != plaintext),
                ("direct-links", self.direct_links != direct_links),
                ("threads", self.threads != threads),
                ("failure-timeout", self.failure_timeout != failure_timeout),
                ("metrics", self.metrics != metrics),
                ("log-format", self.log_format != log_format),
            ]),
            applied: named([
                ("key-file", had_port && has_port && take(&mut self.key, key)),
                ("location", take(&mut self.location, location)),
                ("profile", take(&mut self.profile, profile)),
                ("early-budget", take(&mut self.early_budget, early_budget)),
                ("drain-timeout", take(&mut self.drain_timeout, drain_timeout)),
                ("inline-limit", take(&mut self.inline_limit, inline_limit)),
                ("max-ranks", take(&mut self.max_ranks, max_ranks)),
                ("max-groups", take(&mut self.max_groups, max_groups)),
                ("max-boards", take(&mut self.max_boards, max_boards)),
                ("max-in-flight", take(&mut self.max_in_flight, max_in_flight)),
                ("max-arena", take(&mut self.max_arena, max_arena)),
            ]),
        }
    }
}

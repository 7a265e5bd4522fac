//! Flags, variables and files together.

use std::fs;

use clap::Parser;

use super::*;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    settings: Settings,
}

/// Resolves flags over a file that has a key file called `key` beside it.
fn resolve(flags: &str, file: impl AsRef<[u8]>) -> Result<Config> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("muster.toml");
    fs::write(&path, file).unwrap();
    Key::create_file(folder.path().join("key")).unwrap();
    let command = Command::try_parse_from(["daemon"].into_iter().chain(flags.split_whitespace())).unwrap();
    command.settings.layered(Some(&path))?.into_config()
}

#[test]
fn with_nothing_set_there_is_no_key_and_so_no_port() {
    let config = resolve("", "").unwrap();
    assert!(config.key.is_none() && !config.plaintext);
    assert!(config.listen.ip().is_unspecified());
    assert_eq!((config.listen.port(), config.transport), (7411, Transport::Tcp));
}

#[test]
fn flags_override_a_file_from_any_editor() {
    let file = "\u{feff}key-file = 'key'\r\nthreads = 3\r\nplaintext = true\r\nearly-budget = '512M'\r\n\
                    inline-limit = 4096\r\nfailure-timeout = '90 s'\r\nsocket = '/from/file'\r\n";
    let config = resolve("", file).unwrap();
    assert!(config.key.is_some() && config.plaintext);
    assert_eq!((config.threads, config.early_budget, config.inline_limit), (3, 512 << 20, 4096));
    assert_eq!(config.failure_timeout, Duration::from_secs(90));

    let config = resolve("--plaintext=false --transport quic --early-budget 2GiB --socket /flag", file).unwrap();
    assert_eq!((config.plaintext, config.transport, config.early_budget), (false, Transport::Quic, 2 << 30));
    assert_eq!((config.threads, config.socket), (3, "/flag".into()));
}

#[test]
fn a_file_as_people_type_it_means_the_same() {
    let file = b"Transport = 'QUIC' # Z\xfcrich\nthreads = '2'\nLOG_FORMAT = ' Json'\nplaintext = 'No'\n\
        drain-timeout = '10M'\nfailure-timeout = '2H'\nmetrics = 'localhost:7412'\nsocket = '~/x'\n";
    let config = resolve("", file).unwrap();
    assert_eq!((config.transport, config.threads, config.log_format), (Transport::Quic, 2, LogFormat::Json));
    assert_eq!((config.drain_timeout.as_secs(), config.failure_timeout.as_secs()), (600, 7200));
    assert_eq!(config.metrics.unwrap().to_string(), "127.0.0.1:7412");
    assert_eq!(config.socket, std::env::home_dir().unwrap().join("x"));
}

#[test]
fn a_drain_has_no_limit_unless_it_is_given_one() {
    assert_eq!(resolve("", "").unwrap().drain_timeout, Duration::MAX);
    assert_eq!(resolve("--drain-timeout None", "drain-timeout = '60s'").unwrap().drain_timeout, Duration::MAX);
}

#[test]
fn addresses_may_omit_the_port() {
    let listen = |text| resolve(&format!("--listen {text}"), "key-file = 'key'").unwrap().listen.to_string();
    assert_eq!(
        ["127.0.0.2", "::", "[::1]", "[::1]:9"].map(listen),
        ["127.0.0.2:7411", "[::]:7411", "[::1]:7411", "[::1]:9"]
    );
    let advertised = resolve("--advertise localhost", "key-file = 'key'").unwrap().advertise;
    assert_eq!(advertised.unwrap().to_string(), "127.0.0.1:7411");
    let advertised = resolve("--listen 0.0.0.0:9 --advertise 192.0.2.5", "key-file = 'key'").unwrap().advertise;
    assert_eq!(advertised.unwrap().to_string(), "192.0.2.5:9");
}

#[test]
fn several_addresses_come_as_flags_or_as_a_list_and_replace_those_below() {
    let listens = |flags, file| format!("{:?}", resolve(flags, format!("key-file = 'key'\n{file}")).unwrap().listens());
    for (flags, file) in [
        ("--listen 127.0.0.2 --listen [::1]:9", "listen = ['127.0.0.3', '127.0.0.4']"),
        ("--listen 127.0.0.2,[::1]:9", ""),
        ("", "listen = [\n  '127.0.0.2',\n  '[::1]:9', # fast\n]"),
        ("", "listen = '127.0.0.2, [::1]:9'"),
    ] {
        assert_eq!(listens(flags, file), "[127.0.0.2:7411, [::1]:9]");
    }
}

#[test]
fn mistakes_are_named() {
    for (flags, file, expected) in [
        ("--listen 127.0.0.1", "", "muster keygen"),
        ("", "advertise = '127.0.0.1'", "muster keygen"),
        ("--plaintext", "transport = 'quic'", "QUIC always encrypts"),
        ("--threads 0", "", "invalid threads: 0 is not between 1 and 64"),
        ("--max-ranks 0", "", "invalid max-ranks: 0 is not between 1 and"),
        ("", "max-in-flight = 9000", "invalid max-in-flight: 9000 is not between 2048 and 8192"),
        ("", "metrics = 9411", "invalid metrics: \"9411\""),
        ("--threads 65", "", "invalid threads"),
        ("--failure-timeout 1month", "", "invalid failure-timeout: 1month"),
        ("--listen 127.0.0.1:70000", "key-file = 'key'", "invalid listen"),
        ("--listen 127.0.0.1 --listen 127.0.0.1:7411", "key-file = 'key'", "127.0.0.1:7411 is given twice"),
        ("--listen 0.0.0.0 --listen 127.0.0.1", "key-file = 'key'", "overlap"),
        ("--listen ::1,::2,::3,::4,::5,::6,::7,::8,::9", "key-file = 'key'", "9 addresses are more than 8"),
        ("", "key-file = 'key'\nlisten = []", "invalid listen"),
        ("--advertise 0.0.0.0", "key-file = 'key'", "nobody can dial"),
        ("", "threads = 1\nkeyfile = 'key'", "line 2: unknown key `keyfile`; the nearest is `key-file`"),
        ("", "\n\nearly-budget = 'lots'", "line 3: early-budget: \"lots\" is not a size"),
        ("", "\nearly-budget = 512M # each", "line 2: this value needs quotes: early-budget = \"512M\""),
        ("", "key-file =\u{a0}'key'", "U+00A0"),
        ("", "key-file = “key”", "U+201C"),
        ("", "key-file = /etc/key", "needs quotes"),
        ("--drain-timeout 1month", "", "invalid drain-timeout: 1month"),
        ("", "early-budget = -1", "is not a size"),
        ("", "failure-timeout = 5", "with a unit"),
        ("", "early-budget = 0.5", "line 1: early-budget: \"0.5\" is not a whole number of bytes"),
        ("", "socket = ''", "line 1: socket: \"\" is not the path of a file"),
        ("", "socket = '$HOME/x'", "is not expanded"),
        ("", "socket = 'Z\u{fffd}rich'", "line 1: it has a byte that is not UTF-8"),
        ("", "transport = 'udp'", "use one of: tcp, quic"),
        ("", "threads = 1\nTHREADS = 2", "is given twice"),
        ("", "[daemon]\nthreads = 1", "not a section"),
        ("--advertise 10.0.0.010", "key-file = 'key'", "without leading zeros"),
        ("--advertise 10.5:7411", "key-file = 'key'", "four numbers"),
        ("--advertise 7411", "key-file = 'key'", "four numbers"),
        ("", "metrics = '127.0.0.010:7412'", "without leading zeros"),
    ] {
        let message = resolve(flags, file).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn variables_lie_between_the_flags_and_the_file() {
    let with = |variables: &[(&str, &str)]| {
        let mut settings =
            Settings { threads: Some(2), max_ranks: Some(2), max_groups: Some(2), ..Settings::default() };
        settings.take_variables(|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))?;
        Settings { threads: Some(4), ..Settings::default() }.over(settings).into_config()
    };
    let config = with(&[
        ("MUSTER_THREADS", "3"),
        ("MUSTER_MAX_RANKS", "3\r"),
        ("MUSTER_PLAINTEXT", "1"),
        ("MUSTER_DRAIN_TIMEOUT", "1.5 min"),
    ])
    .unwrap();
    assert_eq!((config.threads, config.max_ranks, config.max_groups), (4, 3, 2));
    assert_eq!((config.plaintext, config.drain_timeout), (true, Duration::from_secs(90)));
    for (name, value) in [("MUSTER_EARLY_BUDGET", "lots"), ("MUSTER_TRANSPORT", "udp"), ("MUSTER_THREADS", "-1")] {
        let message = with(&[(name, value)]).unwrap_err().to_string();
        assert!(message.starts_with(&format!("invalid {name}: {value:?}")), "{message}");
    }
}

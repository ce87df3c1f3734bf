//! Mistakes, and keys that somebody else chose.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use dripgate::Limiter;

use crate::shell::{Shell, policy};

const COMMANDS: [&str; 6] = ["peek", "check", "wait", "reset", "block --for 1h", "unblock"];

#[test]
fn only_a_call_with_a_policy_creates_the_file() {
    let shell = Shell::new();
    for command in COMMANDS.into_iter().chain(["peek --policy 1/s"]) {
        let message = shell.error(&format!("dripgate {command} f k"));
        assert!(message.contains("\"f\": No such file"), "{message}");
        assert!(shell.is_empty());
    }
}

#[test]
fn another_kind_of_file_is_left_as_it_is() {
    let shell = Shell::new();
    fs::write(shell.file(), "these are my notes").unwrap();
    for command in COMMANDS.into_iter().chain(["check --policy 1/s"]) {
        assert!(shell.error(&format!("dripgate {command} f k")).contains("not a shared table"));
        assert_eq!(fs::read(shell.file()).unwrap(), b"these are my notes");
    }
}

#[test]
fn a_bad_argument_names_its_cause() {
    let shell = Shell::new();
    for (arguments, cause) in [
        ("check f k -p 3/fortnight", "fortnight"),
        ("check f k -p 'sliding-log 5/min'", "sliding-counter"),
        ("check f k -p 1/s --cost -1", "--cost"),
        ("check f -p 1/s", "<KEY>"),
        ("wait f k -p 1/s --within soon", "write a span"),
        ("block f k", "--for"),
        ("check f two 'words\r\u{9b}'", "words\\x0d\\u{9b}"),
        ("block f k --for 0s", "unblock"),
    ] {
        let message = shell.error(&format!("dripgate {arguments}"));
        assert!(message.contains(cause) && shell.is_empty(), "{message}");
    }
}

#[test]
fn a_key_that_looks_like_an_option_is_never_let_through_uncounted() {
    let shell = Shell::new();
    let server = shell.server("10/30d");
    for command in ["check", "wait"] {
        assert!(shell.run(0, &format!("dripgate {command} --help")).stdout.contains("Examples:"));
        for key in ["--help", "-h", "--json", "--policy=unlimited", "--"] {
            shell.run(2, &format!("dripgate {command} f {key}"));
            shell.run(0, &format!("dripgate {command} f -- {key}"));
        }
        shell.run(0, &format!("dripgate {command} f -x9 && dripgate {command} f --version"));
    }
    for key in ["--help", "-h", "--json", "--policy=unlimited", "--", "-x9", "--version"] {
        assert_eq!(server.peek(key).used(), 2, "{key}");
    }
}

#[test]
fn any_bytes_are_a_key_and_none_reach_the_terminal() {
    let (shell, key) = (Shell::new(), b"\xff\x1b[2J\xc2\x9b\xe2\x80\xae\nend");
    let server = Limiter::<[u8]>::builder(policy("1/30d")).shared(shell.file()).build().unwrap();
    for command in ["peek", "check", "wait --within 0", "reset", "block --for 1h", "unblock"] {
        for flag in ["", "--json"] {
            _ = server.check(key);
            let mut command = shell.command(&format!("dripgate {command} {flag} f \"$KEY\""));
            let output = command.env("KEY", OsStr::from_bytes(key)).output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(text.contains("\\xff") && !text.contains("\nend"), "{text}");
            assert!(text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')), "{text:?}");
        }
    }
}

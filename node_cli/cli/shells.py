"""Each shell's completion script, and its quoting. No script ever evaluates a candidate."""

import re
import shlex
import sys
from collections.abc import Sequence

# Each command's module in this package.
COMMANDS = {
    **{f"node-{name}": name for name in ("train", "check", "predict", "profile", "export", "distill")},
    "node-import": "import_",
}
UNFINISHED = ("=", ".", "/")  # No space follows these.

_SCRIPTS = {
    "bash": r"""_node_train() {
    local line
    COMPREPLY=()
    while IFS= read -r line; do
        COMPREPLY+=("$line")
    done < <(ASK bash "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
}
complete -o nospace -F _node_train NAMES
""",
    "zsh": r"""_node_train() {
    local -a found
    found=(${(f)"$(ASK zsh "${(@Q)words[1,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)"})
    compadd -S '' -- ${(M)found:#*[=./]}
    compadd -- ${found:#*[=./]}
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
compdef _node_train NAMES
""",
    "fish": r"""function __node_train
    set -l word (commandline -ct | string unescape)
    ASK fish (commandline -opc) "$word" 2>/dev/null
end
for name in NAMES
    complete -c $name -f -a '(__node_train)'
end
""",
}
SHELLS = tuple(_SCRIPTS)


def completion_script(shell: str) -> str:
    # -P: a module in the folder where Tab is pressed must not be imported in place of ours.
    python = shlex.quote(sys.executable.replace("\\", "\\\\") if shell == "fish" else sys.executable)
    script = _SCRIPTS[shell].replace("NAMES", " ".join(COMMANDS))
    return script.replace("ASK", f"{python} -P -m node_cli.cli.completion")


def bash_words(line: str) -> tuple[list[str], str]:
    """The words up to the cursor, which bash would split at each =, and the quote that is still open."""
    for quote in ("", "'", '"'):
        try:
            *words, last = shlex.split(f"{line}_{quote}")  # The _ keeps an empty last word.
        except ValueError:
            continue
        return [*words, last[:-1]], quote
    return [], ""


def bash_replies(candidates: Sequence[str], word: str, tail: str, quote: str) -> list[str]:
    """Bash replaces only the `tail` of the word, and inserts a reply as it is."""
    kept = len(word) - len(bash_words(quote + tail)[0][-1])
    if quote:
        return [each[kept:] for each in candidates if not re.search(r"""['"$`\\!]""", each[kept:])]
    escaped = (re.sub(r"^~(?!/)|[^\w@%+=:,./~-]", r"\\\g<0>", each[kept:]) for each in candidates)
    return [each if each.endswith(UNFINISHED) else f"{each} " for each in escaped]

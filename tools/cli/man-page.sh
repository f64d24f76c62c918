#!/bin/sh
# Prints nibble(1), made from the command's own help so that the two cannot differ.
# Usage: man-page.sh PATH/TO/nibble
set -eu
nibble=$1

# Turns help into roff. $1 is the macro for its usage line, and $2 the width of its first column.
roff() {
    printf '%s\n' "$3" | sed -E "
        s/\\\\/\\\\e/g
        s/^Usage: (.*)/$1 \"\\1\"/
        /^(Commands|Options):\$/d
        /^Example:\$/,\$ !s/^  (.{$2}[^ ]*) +(.*)/.TP\\n.B \\1\\n\\\\\\&\\2/
        s/^Example:\$/&\\n.EX/
        /^Example:/,\$ !s/^\$/.PP/
        s/-/\\\\-/g
        s/'/\\\\(aq/g
        \$s/\$/\\n.EE/"
}

version=$("$nibble" --version)
overview=$("$nibble" --help)
cat <<END
.TH NIBBLE 1 "" "$version" "User Commands"
.nh
.ad l
.SH NAME
nibble \\- run 4-bit language models
.SH SYNOPSIS
END
roff .B 10 "$overview"
echo .SH COMMANDS
for command in $(printf '%s\n' "$overview" | sed -n '/^Commands:$/,/^$/s/^  \([^ ]*\).*/\1/p'); do
    help=$("$nibble" "$command" --help)
    roff .SS 24 "$help"
done
cat <<'END'
.SH EXIT STATUS
0 when done, 1 after a failure and 2 after wrong usage.
.SH ENVIRONMENT
.TP
.B HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN, HF_TOKEN_PATH, HF_HUB_DISABLE_IMPLICIT_TOKEN, HF_HUB_OFFLINE
Where hub models are kept and how they are fetched, as for Hugging Face's own tools.
.TP
.B SSL_CERT_FILE
Other root certificates for downloads.
.TP
.B NIBBLE_CACHE
Where quantized checkpoints are kept, in place of $XDG_CACHE_HOME/nibble or \(ti/.cache/nibble.
.TP
.B XDG_STATE_HOME, NIBBLE_NO_HISTORY
What is entered in a chat is kept in $XDG_STATE_HOME/nibble/history or \(ti/.local/state/nibble/history, unless
NIBBLE_NO_HISTORY is set.
.TP
.B TMPDIR
Where a piped table and the tokens of perplexity's text are kept, in place of /tmp.
.TP
.B NIBBLE_API_KEY
The key that the server's clients must send.
.TP
.B NIBBLE_WGPU_LIBRARY
The wgpu\-native library to load for WebGPU.
.SH SEE ALSO
The whole manual is in share/doc/nibble, under the same prefix as this page.
END

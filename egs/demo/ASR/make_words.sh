#!/usr/bin/env bash
# Makes the demo's words again. They ship with the package, so only a maintainer needs espeak-ng and sox.
set -euo pipefail
out=$(dirname "${BASH_SOURCE[0]}")/../../../recipe_guard/corpora/demo_words

for voice in en-us+m3 en-us+f2 en-gb+m1 en-gb+f4 en-gb-scotland+m2 en-029+f3; do
  mkdir -p "$out/${voice/+/-}"
  for word in go stop left right forward back faster slower yes no; do
    espeak-ng -v "$voice" -s 170 --stdout "$word" |
      sox -V1 -R -t wav - -r 16000 -b 16 --comment '' "$out/${voice/+/-}/$word.flac" \
        gain -6 silence 1 0.005 0.3% reverse silence 1 0.005 0.3% reverse
  done
done

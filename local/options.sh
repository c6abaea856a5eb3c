# shellcheck shell=bash
# Kaldi-style options. A script declares them between the lines "# Options" and "# End of options", one
# to a line, as `name=default  # help`. An option whose default is () may be repeated.

option_lines() { sed -n '/^# Options$/,/^# End of options$/p' "$1" | grep -E '^[a-z_0-9]+='; }

declares_option() { grep -q "^$2=" <<<"$(option_lines "$1")"; }

# Prints the script's opening comment, then the options of each script named.
print_help() {
  local script name default help
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  for script in "$@"; do
    printf '\nOptions of %s:\n' "${script##*/}"
    option_lines "$script" | while IFS= read -r line; do
      name=${line%%=*} default=${line#*=} help=${line#*# }
      default=${default%% *} default=${default#()}
      printf '  --%-26s %s\n' "${name//_/-} $default" "$help"
    done
  done
}

# parse_options ARGS...: sets this script's variables. If $inner_script is set, its options are valid too,
# and all that it declares are gathered in $inner_args. What follows `--` goes to $extra_args.
parse_options() {
  local flag name value known repeated=" "
  inner_args=() extra_args=()
  while (($#)); do
    flag=$1
    shift
    case $flag in
      -h | --help) print_help "$0" ${inner_script:+"$inner_script"} && exit 0 ;;
      --) extra_args=("$@") && return ;;
      --*=*) value=${flag#*=} flag=${flag%%=*} ;;
      --*) value=${1-} && [[ $value != --* ]] && shift || value= ;;
      *) die_of_usage "expected an option, found '$flag'" ;;
    esac
    name=${flag#--} name=${name//-/_} known=false
    [[ $name =~ ^[a-z_0-9]+$ ]] || die_of_usage "unknown option $flag"
    if [[ -n ${inner_script:-} ]] && declares_option "$inner_script" "$name"; then
      inner_args+=("$flag" "$value") known=true
    fi
    if declares_option "$0" "$name"; then
      local -n variable=$name
      if [[ ${variable@a} == *a* && $repeated == *" $name "* ]]; then
        variable+=("$value")
      elif [[ ${variable@a} == *a* ]]; then
        variable=("$value") repeated+="$name "
      else
        printf -v "$name" %s "$value"
      fi
      unset -n variable
      known=true
    fi
    $known || die_of_usage "unknown option $flag"
    [[ -n $value ]] || die_of_usage "$flag needs a value"
  done
}

# forward NAME...: sets $flags to `--name value` for each named variable that has a value.
forward() {
  local name values value
  flags=()
  for name in "$@"; do
    values="${name}[@]"
    for value in "${!values}"; do
      [[ -z $value ]] || flags+=("--${name//_/-}" "$value")
    done
  done
}

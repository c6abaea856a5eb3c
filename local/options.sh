# shellcheck shell=bash disable=SC2034  # the calling script reads the results
# Kaldi-style options. A script declares them between the lines "# Options" and "# End of options", one
# to a line, as `name=default  # help`. An option whose default is () may be repeated.

option_lines() { sed -n '/^# Options$/,/^# End of options$/p' "$1" | grep -E '^[a-z_0-9]+='; }

print_help() {
  local script line name default
  print_opening_comment
  for script in "$0" ${inner_script:+"$inner_script"}; do
    printf '\nOptions of %s:\n' "${script##*/}"
    while IFS= read -r line; do
      name=${line%%=*} default=${line#*=}
      default=${default%% *}
      [[ $script != "$0" && $name == *stage ]] || printf '  --%-28s %s\n' "${name//_/-} ${default#()}" "${line#*# }"
    done < <(option_lines "$script")
  done
}

# check_boolean LABEL DECLARATION VALUE: the scripts themselves compare these with `true`.
check_boolean() {
  if [[ $2 =~ ^(use_fp16|use_bf16|augment|accelerate|allow_pipes)= ]]; then
    [[ $3 =~ ^(true|false|auto)$ ]] || die_of_usage "$1 must be true or false, or auto, not '$3'"
  elif [[ $2 =~ ^[a-z_0-9]+=(true|false)\  ]]; then
    [[ $3 =~ ^(true|false)$ ]] || die_of_usage "$1 must be true or false, not '$3'"
  fi
}

# parse_options ARGS...: sets the variables. If $inner_script is set, its options are valid too, and are
# also gathered in $inner_args. What follows `--` goes to $extra_args.
parse_options() {
  local flag name value declaration own inner given=" "
  own=$(option_lines "$0") inner=${inner_script:+$(option_lines "$inner_script")}
  inner_args=() extra_args=() given_args=()
  while (($#)); do
    flag=$1 value=
    shift
    case $flag in
      -h | --help) print_help; exit 0 ;;
      --) extra_args=("$@") && return ;;
      --*=*) value=${flag#*=} flag=${flag%%=*} ;;
      --*) if [[ ${1:---} != --* ]]; then value=$1 && shift; fi ;;
      *) die_of_usage "expected an option, found '$flag'" ;;
    esac
    name=${flag#--} name=${name//-/_}
    [[ $name =~ ^[a-z_0-9]+$ ]] || die_of_usage "unknown option $flag"
    if ! declaration=$(grep "^$name=" <<<"$own"); then
      declaration=$(grep "^$name=" <<<"$inner") || die_of_usage "unknown option $flag"
      inner_args+=("$flag" "$value")
    fi
    [[ -n $value ]] || die_of_usage "$flag needs a value"
    check_boolean "$flag" "$declaration" "$value"
    if [[ $declaration == "$name=()"* ]]; then
      local -n list=$name
      [[ $given == *" $name "* ]] || list=()
      list+=("$value")
      unset -n list
    else
      [[ $given != *" $name "* ]] || die_of_usage "$flag takes one value, and is given more than once"
      printf -v "$name" %s "$value"
    fi
    given+="$name " given_args+=(--given "--${name//_/-}" "$value")
  done
}

# A variable that a recipe sets must be an option, or be of use to the recipe itself, or be exported.
read_recipe() {
  local _before _name _all _values _declaration _options _uses
  _before=$(compgen -v)
  # shellcheck source=/dev/null
  source "$1"
  _options=$(option_lines "${root:?}/run.sh" && option_lines "$root/prepare.sh" && echo 'train_flags=()')
  _uses=$(sed -E 's/(^|\s)#.*//; s/\w+\+?=//g' "$1")
  for _name in $(compgen -v | grep -vxF -e "$_before" -e "$(compgen -e)" | grep -vE '^(_|BASH|PIPESTATUS|OLDPWD)'); do
    grep -q "^$_name=" <<<"$_options" || grep -qw "$_name" <<<"$_uses" ||
      die_of_usage "$1 sets $_name, which is not an option"
  done
  while IFS= read -r _declaration; do
    _name=${_declaration%%=*} _all="${_declaration%%=*}[@]"
    _values=("${!_all}")
    [[ $_declaration == "$_name=()"* ]] || ((${#_values[@]} < 2)) || die_of_usage "$1: $_name takes one value"
    [[ -z ${_values[0]:-} ]] || check_boolean "$1: $_name" "$_declaration" "${_values[0]}"
  done <<<"$_options"
}

# Drops from a recipe's $train_flags those that the command line gives too.
drop_overridden_train_flags() {
  local word is_overridden=false typed=("${given_args[@]}" "${extra_args[@]%%=*}") kept=()
  for word in "${train_flags[@]}"; do
    if [[ $word == --* ]]; then
      [[ " ${typed[*]} " == *" ${word%%=*} "* ]] && is_overridden=true || is_overridden=false
    fi
    $is_overridden || kept+=("$word")
  done
  train_flags=("${kept[@]}")
}

# A recipe's settings replace the defaults, and the command line replaces both.
parse_options_over_recipe() {
  local file own_data
  # shellcheck source=/dev/null
  [[ -z ${inner_script:-} ]] || source <(option_lines "$inner_script" | grep -vE '^(stop_)?stage=')
  parse_options "$@"
  [[ ${stage:?} =~ ^-?(0|[1-9][0-9]*)$ && ${stop_stage:?} =~ ^-?(0|[1-9][0-9]*)$ ]] ||
    die_of_usage "--stage and --stop-stage take whole numbers"
  ((stage <= stop_stage)) || log "Nothing to do: --stage $stage is after --stop-stage $stop_stage."
  if [[ -z ${recipe:-}${train:-} ]] && ((stage <= 0)); then # a later stage works on the data that is there
    [[ -z ${dev:-}${test[*]:-}${corpus_dir:-} ]] || die_of_usage "name the training data with --train or --recipe"
    recipe=demo
  fi
  if [[ -n ${recipe:=} ]]; then
    file=${root:?}/egs/$recipe/ASR/recipe.sh
    [[ -f $file ]] || file=$recipe
    [[ -f $file ]] || die_of_usage "no recipe '$recipe'. There are: $(cd "$root/egs" && echo *)"
    own_data=${train:-}
    read_recipe "$file"
    if [[ -n $own_data && -n ${corpus:-} ]]; then corpus='' dev='' test=(); fi # its settings, on other data
    [[ -z $own_data ]] || train_weight=()
    parse_options "$@"
  fi
  offer_options
}

runs_stage() { ((stage <= $1 && $1 <= stop_stage)); }

# check_skipped COMMAND...: the command line must not ask these for anything else than what they have made.
check_skipped() { recipe_guard check-skipped "$@" "${given_args[@]}"; }

# Sets $offered to every option of the script, and of the inner one, that has a value.
offer_options() {
  local line name values value
  offered=()
  while IFS= read -r line; do
    name=${line%%=*} values="${line%%=*}[@]"
    for value in "${!values}"; do
      [[ -z $value ]] || offered+=(--offer "--${name//_/-}" "$value")
    done
  done < <(option_lines "$0" && { [[ -z ${inner_script:-} ]] || option_lines "$inner_script"; })
}

# unpack_debs DIRECTORY ARCHITECTURE APT-ARGUMENTS unpacks the packages that apt-get downloads with
# those arguments. Apt gets a state of its own, so the system is left as it is and no service starts.
unpack_debs() {
    local directory=$1 state="$1.apt"
    local apt=(apt-get -qq -o "APT::Architecture=$2" -o "APT::Architectures=$2"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o APT::Sandbox::User=root -o Acquire::Languages=none)
    shift 2
    mkdir -p "$directory" "$state/archives/partial"
    if [ ! -d "$state/lists" ]; then
        mkdir -p "$state/lists/partial"
        touch "$state/status"
        "${apt[@]}" update
    fi
    (cd "$state/archives" && "${apt[@]}" "$@")
    for deb in "$state"/archives/*.deb; do
        dpkg -x "$deb" "$directory"
        rm "$deb"
    done
}

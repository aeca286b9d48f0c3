// Package acl finds out what the cluster allows a user, by probing its nodes. The proxy needs that
// for the commands that it answers itself, and for those that it adds to a client's own.
package acl

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
)

// Permission is something that a user's ACL may deny.
type Permission uint64

// The permissions. Most stand for the command of the same name.
const (
	None Permission = iota // always granted

	// The proxy adds the commands from here to EvalSHAReadOnly to a client's own.
	Multi
	Asking
	ScriptLoad
	Eval
	EvalReadOnly
	EvalSHA
	EvalSHAReadOnly

	Ping
	Role
	Info
	Move
	Select // with an argument that is no database number; see SelectDatabase
	ClientID
	ClientGetName
	ClientSetName
	ClientSetInfo
	ClientInfo
	ClientList
	ClientKill
	ClientUnblock
	ClientReply
	ClientTracking
	ClientCaching
	ClientTrackingInfo
	ClientGetRedir
	ClientNoTouch
	ClientNoEvict
	ClientPause
	ClientCapa
	// DebugEnabled and ModuleEnabled: the nodes' configuration allows DEBUG, and MODULE LOAD or UNLOAD, whatever the user's rules.
	DebugEnabled
	ModuleEnabled
	Monitor
	AllKeys // the user's key patterns allow a write to any key
	// UseAllDatabases is UseDatabase for every database.
	UseAllDatabases
	// UnrestrictedData: the user may run every command on every key. UnrestrictedChannels: also on every channel.
	UnrestrictedData
	UnrestrictedChannels

	// ForDisabledCommand returns these.
	disabledEvalSHA
	disabledEvalSHAReadOnly
	disabledScriptLoad
	disabledScriptExists

	// These have no probe. They are assumed until a node denies them.
	Exists
	GuardKey       // the guard key made from a call's own key
	OrderGuardKey  // the guard key made from an earlier request's key
	getUser        // ACL GETUSER
	controlGetUser // ACL GETUSER, for the control user

	permissionCount
)

const (
	emptyScriptSHA = "da39a3ee5e6b4b0d3255bfef95601890afd80709"
	unusedClientID = "9223372036854775807"
)

// probes has commands that test each permission and change nothing. A node checks permissions
// before arguments, so an error about those is no denial.
var probes = [permissionCount][][]byte{
	Multi:              {resp.MultiFrame, resp.ExecFrame},
	Asking:             {resp.AskingFrame, resp.HelloFrame},
	ScriptLoad:         {resp.Command("SCRIPT", "LOAD", "(")},
	Eval:               {resp.Command("EVAL", "", "0")},
	EvalReadOnly:       {resp.Command("EVAL_RO", "", "0")},
	EvalSHA:            {resp.Command("EVALSHA", emptyScriptSHA, "0")},
	EvalSHAReadOnly:    {resp.Command("EVALSHA_RO", emptyScriptSHA, "0")},
	Ping:               {resp.PingFrame},
	Role:               {resp.Command("ROLE")},
	Info:               {resp.Command("INFO", "cluster")},
	Move:               {resp.Command("MOVE", recordstore.GuardSuffix, "-")},
	Select:             {resp.Command("SELECT", "-")},
	ClientID:           {resp.Command("CLIENT", "ID")},
	ClientGetName:      {resp.Command("CLIENT", "GETNAME")},
	ClientSetName:      {resp.Command("CLIENT", "SETNAME", "")},
	ClientSetInfo:      {resp.Command("CLIENT", "SETINFO", "LIB-VER", "")},
	ClientInfo:         {resp.Command("CLIENT", "INFO")},
	ClientList:         {resp.Command("CLIENT", "LIST", "ID", unusedClientID)},
	ClientKill:         {resp.Command("CLIENT", "KILL", "ID", unusedClientID)},
	ClientUnblock:      {resp.Command("CLIENT", "UNBLOCK", unusedClientID)},
	ClientReply:        {resp.Command("CLIENT", "REPLY", "ON")},
	ClientTracking:     {resp.Command("CLIENT", "TRACKING", "-")},
	ClientCaching:      {resp.Command("CLIENT", "CACHING", "-")},
	ClientTrackingInfo: {resp.Command("CLIENT", "TRACKINGINFO")},
	ClientGetRedir:     {resp.Command("CLIENT", "GETREDIR")},
	ClientNoTouch:      {resp.Command("CLIENT", "NO-TOUCH", "-")},
	ClientNoEvict:      {resp.Command("CLIENT", "NO-EVICT", "-")},
	ClientPause:        {resp.Command("CLIENT", "PAUSE", "-")},
	ClientCapa:         {resp.Command("CLIENT", "CAPA", "-")},
	DebugEnabled:       {resp.Command("DEBUG", "-")},
	ModuleEnabled:      {resp.Command("MODULE", "UNLOAD", "")},
	AllKeys:            {resp.Command("DEL", "\x01{a}"+recordstore.GuardSuffix, "\xfe{b}"+recordstore.GuardSuffix)},
}

// isDeniedBy reports whether reply, to a probe of p, is a denial. A command that the proxy adds is also unusable if the
// nodes have disabled it with rename-command.
func (p Permission) isDeniedBy(reply []byte) bool {
	switch p {
	case Move: // the node checks the keys of each command
		return IsCommandDenied(reply)
	case DebugEnabled, ModuleEnabled:
		return isProtectedCommandError(reply)
	}
	return resp.IsError(reply) && bytes.Contains(reply, []byte("NOPERM")) ||
		p <= EvalSHAReadOnly && bytes.HasPrefix(reply, []byte("-ERR unknown command"))
}

// IsCommandDenied reports whether reply is NOPERM for a command, as opposed to a key or a channel.
func IsCommandDenied(reply []byte) bool {
	return resp.HasCode(reply, "NOPERM") && bytes.HasSuffix(reply, []byte("' command\r\n"))
}

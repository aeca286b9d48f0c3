-- The run-time version of the rules in keyspace.go, for calls whose arguments the script computes. runtimechecks.go
-- declares refusals, and includes slot_pattern.lua.
local function allowed(command, arguments)
  if command == 'KEYS' then return confined(arguments[2]) end
  if command ~= 'SCAN' then return false end
  local pattern
  for i = 3, #arguments, 2 do
    local option = arguments[i]
    if type(option) == 'string' and string.upper(string.match(option, '^%Z*')) == 'MATCH' then
      pattern = arguments[i + 1]
    end
  end
  return confined(pattern)
end

local function check_keyspace(...)
  local command = ...
  command = type(command) == 'string' and string.upper(command)
  if refusals[command] and not allowed(command, {...}) then
    refuse(refusals[command])
  end
  return ...
end

-- Handles patterns and whole-keyspace commands under key rules, with handlers as in namespace_keyspace.lua. It
-- must agree with the pattern mapping in package slots.
local handlers = {}

local function begins(text, start) return string.sub(text, 1, #start) == start end

local function ends(text, ending) return ending == '' or string.sub(text, -#ending) == ending end

local function first_possible(head, tail)
  for pattern, text, first, last, star, ending in string.gmatch(rules, string.rep('([^\t]*)\t', 5) .. '([^\n]*)\n') do
    if (begins(first, head) or star ~= '' and begins(head, first)) and
      (ends(last, tail) or star ~= '' and ends(tail, last)) then
      return text, pattern, ending
    end
  end
end

-- Returns the "{tag}" prefix shared by all names that start with head and end with tail, or nil and the text of
-- the rule that prevents one.
local function shared_prefix(head, tail)
  local text, pattern, ending = first_possible(head, tail)
  if not text then return '' end
  local sample = head .. '\0' .. tail
  local tag = string.match(sample, pattern)
  if tag and string.find(tag, '^[^{}]+$') and (ending == '' or string.match(sample, ending) <= #head + 1) then
    return '{' .. tag .. '}'
  end
  return nil, text
end

local function sort_prefix(pattern)
  local head, after_star = string.match(pattern, '^([^*%z]*)%*(%Z*)')
  if not head then return '' end
  local tail = string.match(after_star, '^(.-)%->.') or string.sub(pattern, #head + 2)
  local found
  local obstacle = begins(head, '{') and first_possible(string.match(head, '^[^}]*}(.*)') or '', tail)
  if not obstacle then found, obstacle = shared_prefix(head, tail) end
  return found or refuse('ERR pattern "' .. string.gsub(string.sub(pattern, 1, 100), '%c', ' ') ..
    '" can name keys that key rule \'' .. obstacle .. "' does not give one hash tag")
end

-- Raises an error unless the stored names in clients, which are the keys of the command name, are in one slot.
local function check_slots(name, clients)
  local first = next(clients)
  for stored in next, clients, first do
    if slot(stored) ~= slot(first) then
      refuse('CROSSSLOT ' .. string.upper(name) .. ' inside a script has keys in several slots. Give them one hash tag')
    end
  end
end

under_rules = {handlers = handlers, sort_prefix = sort_prefix, check_slots = check_slots}

-- Maps the pattern call[at], and returns the length of the added prefix. Raises an error if it spans slots.
local function confine(call, at)
  local pattern, found = call[at], nil
  if type(pattern) == 'string' then
    local head = string.match(pattern, '^[^*?[\\]*')
    if head ~= pattern then
      found = shared_prefix(head, '')
    elseif not find_rule(pattern, true) then
      local stored = names[pattern]
      found = string.sub(stored, 1, #stored - #pattern)
    end
  end
  if not found or not confined(found .. pattern) then refuse(refusals[string.upper(call[1])]) end
  call[at] = found .. pattern
  return #found
end

-- Converts stored to client names. A pattern with its own hash tag can also match the stored names of other
-- keys, which are dropped.
local function client_names(stored, length)
  local found = {}
  for i = 1, #stored do
    local name = string.sub(stored[i], length + 1)
    if not find_rule(name, true) then found[#found + 1] = name end
  end
  return found
end

function handlers.keys(call)
  local length = confine(call, 2)
  local reply = send(call)
  return true, reply.err and reply or client_names(reply, length)
end

function handlers.scan(call)
  local last_match = 0
  for i = 3, call.n, 2 do
    if option(call[i]) == 'match' then last_match = i + 1 end
  end
  local length = confine(call, last_match)
  local reply = send(call)
  if not reply.err then reply[2] = client_names(reply[2], length) end
  return true, reply
end

for command, refusal in pairs(refusals) do
  local name = string.lower(command)
  handlers[name] = handlers[name] or function() refuse(refusal) end
end

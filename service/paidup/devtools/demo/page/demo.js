// The bar at the top, which stands in for your sign-in and your backend. Only `user` is part of the
// example: { userId, token } from your identity provider, or null.
export const user = JSON.parse(sessionStorage.getItem("user"));

export async function post(action, body) {
  const response = await fetch(`/demo/${action}`, { method: "POST", body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.message);
  return answer;
}

const signIn = document.getElementById("sign-in");
const tools = document.getElementById("tools");
const note = document.getElementById("demo-note");
const fail = (error) => (note.textContent = error.message);

(user ? tools : signIn).hidden = false;
document.getElementById("sign-out").textContent = `Sign out ${user?.userId}`;

signIn.onsubmit = (event) => {
  event.preventDefault();
  post("sign-in", { userId: signIn.userId.value }).then((answer) => {
    sessionStorage.setItem("user", JSON.stringify(answer));
    location.reload();
  }, fail);
};

tools.onclick = ({ target }) => {
  if (target.name === "sign-out") {
    sessionStorage.clear();
    location.reload();
  } else if (target.name) {
    note.textContent = "";
    post(target.name, { userId: user.userId, declined: target.value === "declined" }).then(
      () => dispatchEvent(new Event("focus")), // The page refreshes when its window gains focus.
      fail,
    );
  }
};
